//! The rules.

mod rules;
mod when;
