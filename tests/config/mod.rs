//! The config file, in each of its forms.

mod as_typed;
mod bad_configs;
mod helm_forms;
mod pem_files;
