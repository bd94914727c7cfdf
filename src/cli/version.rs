//! `version`: this program's, and each running replica's.

use anyhow::Result;
use serde_json::{Value, json};

use super::connection::Target;
use super::output::Output;
use crate::text::printable;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Options {
    /// Show only this program's version, and ask no cluster
    #[arg(long)]
    client: bool,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    output: Output,
}

pub async fn run(Options { client, target, output }: Options) -> Result<()> {
    let logs = if client { Ok(Vec::new()) } else { async { target.connect().await?.logs().await }.await };
    let running = logs.iter().flatten().filter(|(_, log)| log.is_of_a_running_replica());
    let mut lines = vec![format!("Client: {VERSION}")];
    lines.extend(running.clone().map(|(name, log)| printable(&format!("Replica {name}: {}", log.replica.version))));
    let replicas: Vec<Value> =
        running.map(|(name, log)| json!({ "name": name, "version": log.replica.version })).collect();
    if replicas.is_empty() && !client && logs.is_ok() {
        lines.push("No replica is running.".to_owned());
    }
    output.print(lines.join("\n"), &json!({ "client": VERSION, "replicas": replicas }));
    logs.map(drop)
}
