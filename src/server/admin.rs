//! Answers the admin's commands, on a standalone server's socket.

use serde_json::json;

use super::app::Live;
use crate::config::Config;
use crate::ledger::socket::{AdminSocket, Listener, Request};

/// Opens the socket if the server is standalone. Joins do not need it, so a failure is only a warning.
pub fn listen(config: &Config) -> Option<Listener> {
    let listener = AdminSocket::beside(&config.ledger_file()?).listen();
    let warn = |error: &anyhow::Error| {
        tracing::warn!(cause = format!("{error:#}"), "the admin's commands work only while this server is stopped");
    };
    listener.inspect_err(warn).ok()
}

pub async fn serve(listener: &Listener, live: &Live) {
    let answer = async |request: Request| {
        let app = live.get();
        match request {
            Request::Store(call) => app.admission.ledger.answer_remote(call).await,
            Request::Log => Ok(json!(app.process.audit.decisions.snapshot(false, &app.process.clocks))),
            Request::Config => Ok(json!(app.config_text)),
        }
    };
    listener.serve(answer).await;
}
