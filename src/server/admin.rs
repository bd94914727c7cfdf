//! Answers the admin's commands, on a standalone server's socket.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};

use super::app::Live;
use crate::config::Config;
use crate::ledger::socket::{CONFIG, LOG, Listener};

/// Opens the socket if the server is standalone. Joins do not need it, so a failure is only a warning.
pub fn listen(config: &Config) -> Option<Listener> {
    let listener = Listener::beside(&config.ledger_file()?);
    let warn = |error: &anyhow::Error| {
        tracing::warn!(cause = format!("{error:#}"), "the admin's commands work only while this server is stopped");
    };
    listener.inspect_err(warn).ok()
}

pub async fn serve(listener: &Listener, live: &Live) {
    let log = async |live: State<Live>| {
        let process = &live.get().process;
        Json(process.audit.decisions.snapshot(false, &process.clocks))
    };
    let config = async |live: State<Live>| Json(live.get().config_text.clone());
    let routes = Router::new().route(LOG, post(log)).route(CONFIG, post(config)).with_state(live.clone());
    listener.serve(routes.merge(Arc::clone(&live.get().admission.ledger).admin_routes())).await;
}
