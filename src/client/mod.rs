//! `node-join`: proves what this machine is, and installs the kubelet credentials that come back.

mod api_server;
mod check_reply;
mod check_servers;
mod connection;
pub mod files;
mod finish;
mod installed_credentials;
mod join;
pub mod keys;
pub mod kubeadm;
pub mod kubelet_flags;
mod options;
mod origin;
mod provers;
mod repair;
mod restart;
mod save_credentials;
mod setup;
mod sync;
mod tls_failure;
pub mod transport;
mod trust;

use std::io::Write;
use std::process::ExitCode;

#[cfg(feature = "server")]
pub use self::join::install;
pub use self::join::join;
use self::options::Action;
pub use self::options::Options;
use self::provers::Provers;
use crate::text::report;

/// Runs `node-join` on the process's arguments.
pub fn main() -> ExitCode {
    let (options, given) = Options::from_command_line();
    let outcome = match options.action {
        Action::Join => join(&options),
        Action::Sync => sync::run(&options),
        Action::Check => check_servers::run(&options),
        Action::Install => setup::install(&options, &given),
        Action::Uninstall => setup::uninstall(&options.root),
        Action::Finish => finish::run(&options),
        Action::Fingerprint => Provers::fingerprint(&options),
    };
    match outcome {
        // This goes to stdout alone, for scripts.
        Ok(fingerprint) if options.action == Action::Fingerprint => {
            writeln!(std::io::stdout(), "{fingerprint}").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        Ok(summary) => {
            report(format_args!("node-join: {summary}"));
            ExitCode::SUCCESS
        }
        Err(failure) => {
            report(format_args!("node-join: {failure}"));
            ExitCode::from(failure.exit_status())
        }
    }
}
