//! The `node-authorizer` command.

mod arguments;
mod ca;
mod cluster;
mod completion;
mod config;
mod config_source;
mod connection;
mod demo;
mod differences;
mod doctor;
mod enforcement;
mod explain;
mod init;
mod issue;
mod kops_flags;
mod nodes;
mod output;
mod rules;
mod signals;
mod simulation;
mod spreadsheet;
mod status;
mod table;
mod terminal;
mod times;
#[cfg(feature = "aws")]
mod trust;
mod version;
mod why;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser};

use self::signals::stop_signal;
use crate::config::Origin;
use crate::protocols::kops_legacy;
use crate::server::{Server, SharedKey};
use crate::telemetry::logging;
use crate::text::{causes, report};

/// Under this name on the `PATH`, kubectl runs the program as `kubectl node-authorizer`.
const KUBECTL_PLUGIN: &str = "kubectl-node_authorizer";

/// Lets a freshly booted machine join a Kubernetes cluster with no shared secret
#[derive(Parser)]
#[command(name = "node-authorizer", version)]
enum Command {
    /// Write the Helm values, user data and Terraform with which machines join the current cluster
    Init(Box<init::Options>),
    /// Run the server, which decides on joins
    Server(Box<ServerOptions>),
    /// Get a bootstrap token, as the client of kops 1.19 did. Other nodes use node-join
    Client(Box<kops_legacy::client::Options>),
    /// Check, test and compare config files
    Config(Box<config::Options>),
    /// Show, rule by rule, whether a machine would be admitted
    Explain(Box<explain::Options>),
    /// Show the replicas, the nodes, what expires soon, and which checks are in force
    Status(Box<status::Options>),
    /// Show why a machine did or did not join, or list recent refusals
    Why(Box<why::Options>),
    /// Check an installation, or a cluster before the install, and give the fix for each problem
    Doctor(Box<doctor::Options>),
    /// Follow a rotation of the cluster's CA
    #[command(subcommand)]
    Ca(ca::Command),
    /// Show the versions of this program and of the replicas
    Version(Box<version::Options>),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Pin a cloud's signing certificates
    #[cfg(feature = "aws")]
    #[command(subcommand)]
    Trust(trust::Cloud),
    /// List, enroll, revoke and release nodes, and show their history
    Nodes(Box<nodes::Options>),
    /// Write a control-plane node's kubelet credentials straight from the CA, with no server
    Issue(Box<issue::Options>),
    /// Start a throwaway server, join a node to it, and revoke that node
    Demo(demo::Options),
    /// Exit 0 if a server has created the file of its --take-over. This is the chart's startup probe
    #[command(hide = true)]
    HasStarted { file: PathBuf },
}

#[derive(clap::Args)]
struct ServerOptions {
    /// The config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Share the ports with a replica that runs on this host, and create FILE once that one may be stopped
    #[arg(long, value_name = "FILE", requires = "config")]
    take_over: Option<PathBuf>,

    /// Fill this empty Secret with a random key, and wait until FILE, where it is mounted, has that key
    #[arg(long, value_name = "NAMESPACE/NAME=FILE", requires = "config")]
    shared_key: Option<SharedKey>,

    #[command(flatten)]
    log: logging::Options,

    #[command(flatten)]
    kops: kops_flags::Flags,
}

/// Runs `node-authorizer` on the process's arguments.
pub fn main() -> ExitCode {
    // kube and reqwest use the process's default crypto provider. Installing it fails only if one is set already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    completion::answer_shell(Command::command);
    let command = parse();
    // Cap the number of threads, because each has a heap of its own. Four already outpace an API server.
    let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(8)
        .enable_all()
        .build();
    let runtime = runtime.context("cannot start the runtime");
    match runtime.and_then(|runtime| runtime.block_on(run(command))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report(format_args!("node-authorizer: {}", causes(error.as_ref())));
            ExitCode::FAILURE
        }
    }
}

/// Parses the arguments, and refuses kops flags beside `--config`. clap's own check for conflicts would count
/// environment variables too, which may be meant for another program.
fn parse() -> Command {
    let mut command = Command::command();
    if std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(KUBECTL_PLUGIN)) {
        command = command.bin_name("kubectl node-authorizer");
    }
    let words = arguments::reordered(&command, std::env::args_os());
    let matches = command.get_matches_from(words);
    if let Some(server) = matches.subcommand_matches("server").filter(|server| server.contains_id("config")) {
        let flags = kops_flags::Flags::augment_args(clap::Command::new("server"));
        let is_given = |flag: &&Arg| server.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        if let Some(flag) = flags.get_arguments().find(is_given).and_then(Arg::get_long) {
            Command::command()
                .error(ErrorKind::ArgumentConflict, format!("--{flag} cannot be used with --config"))
                .exit();
        }
    }
    Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Init(options) => init::run(*options).await,
        Command::Server(options) => {
            let ServerOptions { config, take_over, shared_key, log, kops } = *options;
            log.start(true)?;
            let mut stop = std::pin::pin!(stop_signal()?);
            let prepare = async {
                let origin = if let Some(path) = config { Origin::File(path) } else { kops.origin().await? };
                Server::prepare(origin, take_over, shared_key).await
            };
            tokio::select! {
                server = prepare => server?.run(stop).await,
                () = &mut stop => Ok(()),
            }
        }
        Command::Client(options) => tokio::task::spawn_blocking(move || kops_legacy::client::run(&options)).await?,
        Command::Config(options) => config::run(*options).await,
        Command::Explain(options) => explain::run(*options).await,
        Command::Status(options) => status::run(*options).await,
        Command::Why(options) => why::run(*options).await,
        Command::Doctor(options) => doctor::run(*options).await,
        Command::Ca(command) => ca::run(command).await,
        Command::Version(options) => version::run(*options).await,
        Command::Completions { shell } => completion::print_script(shell),
        #[cfg(feature = "aws")]
        Command::Trust(cloud) => trust::run(cloud).await,
        Command::Issue(options) => issue::run(*options).await,
        Command::Nodes(options) => nodes::run(*options).await,
        Command::Demo(options) => demo::run(options).await,
        Command::HasStarted { file } => file.metadata().map(drop).context("the server has not started"),
    }
}
