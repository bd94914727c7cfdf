//! `node-join`: proves what this machine is, and installs the kubelet credentials that come back.

mod actions;
mod check;
pub mod files;
mod finish;
mod installed_credentials;
pub mod keys;
#[cfg(feature = "server")]
pub mod kops;
pub mod kubeadm;
pub mod kubelet_flags;
mod options;
mod proof;
mod retry;
pub mod setup;
mod sync;
mod transport;
mod trust;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;

use self::files::NodeFiles;
use self::keys::Keys;
use self::options::Action;
pub use self::options::Options;
use self::proof::Provers;
use self::retry::{AttemptError, Deadline};
use self::transport::{Server, Servers};
use crate::text::report;
use crate::wire::{BIND_PATH, Bound, CredentialKind, ExpectedCsr, JOIN_PATH, JoinReply, JoinRequest, KUBELET_PATH};

/// The longest that a node which could already start its kubelet is kept waiting.
const OPTIONAL_CALL: Duration = Duration::from_secs(20);

/// Runs `node-join` on the process's arguments.
pub fn main() -> ExitCode {
    let (options, given) = Options::from_command_line();
    let outcome = match options.action {
        Action::Join => join(&options),
        Action::Sync => sync::run(&options),
        Action::Check => actions::check(&options),
        Action::Install => setup::install(&options, &given),
        Action::Uninstall => setup::uninstall(&options.root),
        Action::Finish => finish::run(&options),
    };
    match outcome {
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

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("denied: {0}")]
    Denied(String),
    #[error("gave up after {0}")]
    GaveUp(String),
    #[error("not joining yet: {0}")]
    NotYet(String),
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

impl Failure {
    fn exit_status(&self) -> u8 {
        match self {
            Self::Other(_) => 1,
            Self::Usage(_) => 2,
            Self::Denied(_) => 3,
            Self::GaveUp(_) | Self::NotYet(_) => 4,
        }
    }
}

/// Leaves the machine with credentials, and says how.
pub fn join(options: &Options) -> Result<String, Failure> {
    let deadline = Deadline::after(options.timeout);
    options.check_layout()?;
    let provers = Provers::new(options)?;
    let files = NodeFiles::new(&options.root, options.layout);
    let servers = Servers::new(options, files.learnt_cas(&options.discovery.digest()?))?;
    let _lock = retry::until(&deadline, || {
        files.try_lock()?.ok_or_else(|| AttemptError::retry("another node-join is running"))
    })?;
    let run = Run { options, provers, files, servers };
    let held = installed_credentials::inspect(&run.files, Timestamp::now());
    if options.bind_secret {
        let held =
            held.context("--bind-secret needs the node's current kubelet certificate, and there is no valid one")?;
        return run.bind(&held, &deadline);
    }
    if options.kubelet.save(&run.files)? && run.files.has_kubeconfig() {
        actions::owe_restart(options, &run.files)?;
    }
    let Some(held) = held.filter(|_| !options.force) else { return run.ask(&deadline) };

    // Whatever happens now, the kubelet can start, so no failure may hold up the boot.
    let (brief, holds) = (
        Deadline::after(deadline.limit(OPTIONAL_CALL)),
        format!("{} already holds a certificate that is valid until {}", held.node, held.expires_at),
    );
    let mut notes = Vec::from_iter(actions::restart(options, &run.files).err().map(|error| format!("{error:#}")));
    if !run.files.is_introduced() {
        notes
            .push(run.bind(&held, &brief).unwrap_or_else(|failure| format!("its join secret is not bound: {failure}")));
    }
    // A token would lapse before the kubelet, which is still running on its certificate, ever read it.
    if held.is_due && options.credential == CredentialKind::Certificate {
        match run.ask(&brief) {
            Ok(summary) => return Ok(summary),
            Err(failure @ Failure::Other(_)) => return Err(failure),
            Err(failure) => notes.push(format!("it is due for renewal, which failed: {failure}")),
        }
    }
    Ok([vec![holds], notes].concat().join("; "))
}

struct Run<'a> {
    options: &'a Options,
    provers: Provers,
    files: NodeFiles,
    servers: Servers<'a>,
}

impl Run<'_> {
    /// Joins, with a new secret if the admin has voided the old.
    fn ask(&self, deadline: &Deadline) -> Result<String, Failure> {
        match self.join_and_install(deadline) {
            Err(Failure::Denied(why)) if why.starts_with("secret-voided:") => {
                self.files.discard_join_secret()?;
                self.join_and_install(deadline)
            }
            outcome => outcome,
        }
    }

    fn join_and_install(&self, deadline: &Deadline) -> Result<String, Failure> {
        let Self { options, files, .. } = self;
        let keys = (options.credential == CredentialKind::Certificate).then(Keys::generate).transpose()?;
        files.check_writable()?;
        let mut request = JoinRequest {
            authorizer: String::new(),
            proof: None,
            node_name: None,
            credential: options.credential,
            client_csr: None,
            serving_csr: None,
            // On disk before it is sent: were the reply lost, nothing else would get this machine back in.
            join_secret: Some(files.join_secret()?),
        };
        let mut ask = |server: &Server<'_>, expected: Option<&ExpectedCsr>| -> Result<(JoinReply, _), AttemptError> {
            let (authorizer, prover) = self.provers.offered_by(server)?;
            request.authorizer = authorizer.to_owned();
            request.node_name = prover.node_name();
            keys.iter().try_for_each(|keys| keys.fill(&mut request, expected))?;
            let binding = || Ok(request.binding(&server.info()?.cluster_name));
            request.proof = prover.prove(&binding, deadline)?;
            Ok((server.post(JOIN_PATH, &request)?, server.roots.clone()))
        };
        let (reply, roots) = retry::until(deadline, || {
            self.servers.first_answer(deadline, |server| match ask(server, None) {
                Err(AttemptError::Mismatch(expected)) => ask(server, Some(&expected)),
                answer => answer,
            })
        })?;
        // This waits for a wrong clock to be corrected, which asking for more certificates would not do.
        let checked = retry::until(deadline, || check::reply(&reply, keys.as_ref(), Timestamp::now()))?;
        if files.has_kubeconfig() {
            actions::owe_restart(options, files)?;
        }
        files.learn_cas(&checked, &roots, &options.discovery.digest()?)?;
        files.install(&checked, &options.kubelet)?;
        if options.force && keys.is_none() {
            files.retire_certificate()?;
        }
        actions::restart(options, files)?;
        Ok(format!("joined as {}; the {} is valid until {}", checked.node_name, options.credential, checked.expires_at))
    }

    /// Lets a node that was adopted get back in by itself once its certificate has expired.
    fn bind(&self, held: &installed_credentials::InstalledCertificate, deadline: &Deadline) -> Result<String, Failure> {
        let request = serde_json::json!({ "joinSecret": self.files.join_secret()? });
        let servers = self.servers.as_node(held)?;
        let bound: Bound =
            retry::until(deadline, || servers.first_answer(deadline, |server| server.post(BIND_PATH, &request)))?;
        let kubelet = retry::until(deadline, || servers.first_answer(deadline, |server| server.get(KUBELET_PATH)))?;
        sync::apply_on_join(&self.files, &kubelet)?;
        self.files.introduce(&bound.node_name, &bound.provider_id)?;
        Ok(format!("the join secret of {} is bound", bound.node_name))
    }
}

/// Checks and installs certificates for `keys` that came by some other way than a server.
#[cfg(feature = "server")]
pub fn install(reply: &JoinReply, keys: &Keys, files: &NodeFiles) -> Result<(), Failure> {
    let _lock = files.try_lock()?.context("a node-join is running")?;
    let at_once = Deadline::after(Duration::ZERO);
    let checked = retry::until(&at_once, || check::reply(reply, Some(keys), Timestamp::now()))?;
    Ok(files.install(&checked, &kubelet_flags::KubeletFlags::default())?)
}
