//! The admin's commands.

mod advice;
mod config;
mod day_two;
mod demo;
mod diff;
mod enroll_file;
mod explain;
mod history;
mod identifiers;
mod init;
mod issue;
mod like_kubectl;
mod nodes;
mod racks;
mod trust;

mod cluster {
    mod adoption;
    mod doctor;
    mod why;
    mod wide_commands;
}
