//! `why`: what the replicas have decided, and for what reasons.

mod follow;
mod recent;
mod subject;

use std::path::PathBuf;

use anyhow::Result;

use self::subject::SearchTerm;
use super::cluster::Cluster;
use super::config_source::read_config;
use super::connection::Connection;
use super::output::Output;

#[derive(clap::Args)]
pub struct Options {
    /// A node's name, an instance's ID, a provider ID, a source address, or a request ID [default: list recent refusals]
    subject: Option<SearchTerm>,

    /// Print each new decision, or each about the subject, until interrupted
    #[arg(long, short)]
    follow: bool,

    /// The config of a standalone server
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    cluster: Cluster,

    #[command(flatten)]
    output: Output,
}

pub async fn run(Options { subject, follow, config, cluster, output }: Options) -> Result<()> {
    let config = config.as_deref().map(read_config).transpose()?;
    let connection = Connection::open(&cluster, config.as_ref(), false).await?;
    match subject {
        subject if follow => follow::run(connection, subject.as_ref(), output).await,
        Some(subject) => subject::run(&connection, &subject, output).await,
        None => recent::run(&connection, output).await,
    }
}
