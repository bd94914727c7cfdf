//! The config file. Each module defines and checks its own block, and `docs/reference/configuration.md` describes them all.

mod file;
mod findings;
pub mod helm;
mod origin;
mod place;
pub mod schema;
mod source;
mod trial;
mod yaml;

pub use self::file::{Config, Mode, Webhook, is_cluster_name};
pub use self::findings::{Finding, Level, findings};
pub use self::origin::Origin;
pub use self::source::{read, read_file};
pub use self::trial::findings_in_files;
pub use self::yaml::from_yaml;
