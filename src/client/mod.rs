//! `node-join`: proves what this machine is, and installs the kubelet credentials that come back.
//!
//! A run reads the [`disk`] once, makes a [`plan`], and gives its steps to the [`executor`].

mod api_server;
mod certificate;
mod check_reply;
mod check_servers;
mod connection;
mod disk;
mod executor;
pub mod files;
#[cfg(feature = "server")]
mod issued;
mod join;
mod journal;
pub mod keys;
pub mod kubeadm;
mod kubelet;
mod kubelet_failure;
pub mod kubelet_flags;
mod options;
mod owner;
mod plan;
mod provers;
mod rotation;
mod save_credentials;
mod save_flags;
mod setup;
mod sync;
mod tls_failure;
pub mod transport;
mod trust;

use std::io::Write;
use std::process::ExitCode;

pub use self::executor::run;
#[cfg(feature = "server")]
pub use self::issued::save_issued;
use self::options::Action;
pub use self::options::Options;
use self::provers::Provers;
use crate::outbound::retry::Failure;
use crate::text::report;

/// Runs `node-join` on the process's arguments.
pub fn main() -> ExitCode {
    let options = Options::from_command_line();
    let outcome = match options.action {
        Action::Join | Action::Sync | Action::Install | Action::Finish => run(&options),
        Action::Check => check_servers::run(&options),
        Action::Uninstall => setup::uninstall(&options),
        Action::Fingerprint => Provers::fingerprint(&options),
    };
    match outcome {
        // This goes to stdout alone, for scripts.
        Ok(fingerprint) if options.action == Action::Fingerprint => {
            writeln!(std::io::stdout(), "{fingerprint}").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        outcome => {
            let status = outcome.as_ref().map_or_else(Failure::exit_status, |_| 0);
            report(format_args!("node-join: {}", outcome.unwrap_or_else(|failure| failure.to_string())));
            ExitCode::from(status)
        }
    }
}
