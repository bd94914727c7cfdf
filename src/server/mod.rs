//! The server: puts the other modules together from a config, and serves them over HTTPS.

mod admin;
mod app;
mod downloads;
mod join;
mod node_routes;
mod port;
mod problem;
mod process;
mod proxy_port;
mod reload;
pub mod rights;
mod routes;
mod run;
mod status;
mod webhook;

pub use self::run::Server;
pub use self::webhook::is_asked as is_webhook_asked;
