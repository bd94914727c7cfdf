//! The server: puts the other modules together from a config, and serves them over HTTPS.

mod admin;
mod admission_webhook;
mod api_servers;
mod app;
mod ca_reports;
mod download_content;
mod downloads;
mod join;
mod kubelet_failures;
mod node_routes;
mod port;
mod problem;
mod process;
mod proxy_port;
mod reload;
pub mod rights;
mod routes;
mod run;
mod shared_key;
mod status;
mod takeover;
mod webhook;

pub use self::run::Server;
pub use self::shared_key::SharedKey;
