//! The config file. Each module defines and checks its own block, and `docs/reference/configuration.md` describes them all.

mod file;
pub mod helm;
mod origin;
mod place;
mod review;
pub mod schema;
mod source;
mod yaml;

pub use self::file::{Config, is_cluster_name};
pub use self::origin::Origin;
pub use self::review::{Finding, review};
pub use self::source::{read, read_file};
pub use self::yaml::from_yaml;
