//! The admin's commands.

mod config;
mod demo;
mod explain;
mod init;
mod issue;
mod nodes;
mod trust;

mod cluster {
    mod adoption;
    mod doctor;
    mod why;
    mod wide_commands;
}
