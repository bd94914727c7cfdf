//! The config file, in each of its forms.

mod bad_configs;
mod helm_forms;
