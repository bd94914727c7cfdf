//! `why`: what the replicas have decided, and for what reasons.

mod follow;
mod present;
mod recent;
mod subject;

use anyhow::Result;

use self::subject::SearchTerm;
use super::connection::Target;
use super::output::Output;

#[derive(clap::Args)]
pub struct Options {
    /// A node's name, an instance's ID, a provider ID, a source address, or a request ID [default: list recent refusals]
    #[arg(add = super::completion::node_names())]
    subject: Option<SearchTerm>,

    /// Print each new decision, or each about the subject, until interrupted
    #[arg(long, short)]
    follow: bool,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    output: Output,
}

pub async fn run(Options { subject, follow, target, output }: Options) -> Result<()> {
    let connection = target.connect().await?;
    match subject {
        subject if follow => follow::run(connection, subject.as_ref(), output).await,
        Some(subject) => subject::run(&connection, &subject, output).await,
        None => recent::run(&connection, output).await,
    }
}
