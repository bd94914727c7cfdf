//! `node-join`'s default action: gets credentials for the kubelet, unless the machine has valid ones.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;

use super::files::NodeFiles;
use super::installed_credentials::{self, InstalledCertificate};
use super::keys::Keys;
use super::options::Options;
use super::origin::{self, Machine, Origin};
use super::provers::Provers;
use super::transport::{Server, Servers};
use super::{check_reply, repair, restart, save_credentials, sync};
use crate::authorizers::Attempt;
use crate::outbound::retry::{self, AttemptError, Deadline, Failure};
use crate::text::report;
use crate::wire::{
    BIND_PATH, Bound, Challenge, CredentialKind, ExpectedCsr, JOIN_PATH, JoinReply, JoinRequest, KUBELET_PATH, Reason,
};

/// The time allowed for optional calls, on a node that could already start its kubelet.
const OPTIONAL_CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// Makes sure that the machine has credentials, and returns a summary of what was done.
pub fn join(options: &Options) -> Result<String, Failure> {
    let deadline = Deadline::after(options.timeout);
    options.check_layout()?;
    let provers = Provers::new(options)?;
    let files = NodeFiles::new(&options.root, options.layout);
    let servers = Servers::new(options, files.learnt_cas(&options.discovery.digest()?))?;
    let _lock = retry::until(&deadline, || {
        files.try_lock()?.ok_or_else(|| AttemptError::retry("another node-join is running"))
    })?;
    files.remove_unfinished();
    let run = Run { options, provers, files, servers };
    let held = || installed_credentials::inspect(&run.files, Timestamp::now());
    if options.bind_secret {
        let held =
            held().context("--bind-secret needs the node's current kubelet certificate, and there is no valid one")?;
        return run.bind(&held, &deadline);
    }
    let mut origin = Origin::read(&run.files);
    let machine = origin.compare(&run.provers, &deadline);
    if matches!(machine, Machine::Cloned) {
        // A kubelet that is running has the other machine's key in memory.
        restart::request(options, &run.files)?;
        Origin::discard(&run.files)?;
        restart::run_if_requested(options, &run.files)
            .unwrap_or_else(|error| report(format_args!("node-join: {error:#}")));
    }
    if options.kubelet.save(&run.files)? && run.files.has_kubeconfig() {
        restart::request(options, &run.files)?;
    }
    let Some(held) = held().filter(|_| !options.force) else { return run.join(&machine, &deadline) };
    let deadline = Deadline::after(deadline.limit(OPTIONAL_CALL_TIMEOUT));
    origin.fill_in(&run.provers, &run.files, &deadline)?;
    run.maintain(&held, &origin, &machine, &deadline)
}

struct Run<'a> {
    options: &'a Options,
    provers: Provers,
    files: NodeFiles,
    servers: Servers<'a>,
}

impl Run<'_> {
    /// Looks after a node whose certificate is valid. The kubelet can start, so no server may hold up the boot.
    fn maintain(
        &self,
        held: &InstalledCertificate,
        origin: &Origin,
        machine: &Machine,
        deadline: &Deadline,
    ) -> Result<String, Failure> {
        let Self { options, files, .. } = self;
        origin.check_cluster(options, &self.servers, files, held, deadline)?;
        let mut notes =
            vec![format!("{} already holds a certificate that is valid until {}", held.node, held.expires_at)];
        let has_joined = files.has_joined() || origin.has_joined;
        if repair::needs_server(files, held) {
            if has_joined {
                restart::request(options, files)?;
            }
            let bound = self.bind(held, deadline);
            notes.push(bound.unwrap_or_else(|failure| format!("its join secret is not bound: {failure}")));
        }
        if has_joined {
            let restored = repair::restore(files, held, origin, || restart::request(options, files))?;
            notes.extend((!restored.is_empty()).then(|| format!("restored {}", restored.join(", "))));
        }
        notes.extend(restart::run_if_requested(options, files).err().map(|error| format!("{error:#}")));
        // Renew early only with a certificate. A token would expire unread, since the kubelet still runs on its
        // certificate.
        let is_due = held.is_due && options.credential == CredentialKind::Certificate;
        // A machine that may only have been renamed keeps its credentials until it has new ones.
        let is_renamed = matches!(machine, Machine::Renamed { .. });
        if is_due || is_renamed {
            match self.join(machine, deadline) {
                Ok(summary) => return Ok(summary),
                // The new files are partly or wholly in place, and the kubelet has not been restarted on them.
                Err(failure @ Failure::Other(_)) if files.restart_marker().exists() => return Err(failure),
                Err(failure) if is_renamed => notes.push(format!("it could not join under its new name: {failure}")),
                Err(failure) => notes.push(format!("it is due for renewal, which failed: {failure}")),
            }
        }
        Ok(notes.join("; "))
    }

    /// Joins, with a new secret if the admin has voided the old.
    fn join(&self, machine: &Machine, deadline: &Deadline) -> Result<String, Failure> {
        match self.join_and_install(machine, deadline) {
            Err(Failure::Denied { reason: Some(Reason::SecretVoided), .. })
                if !matches!(machine, Machine::Renamed { .. }) =>
            {
                self.files.discard_join_secret()?;
                self.join_and_install(machine, deadline)
            }
            outcome => outcome,
        }
    }

    fn join_and_install(&self, machine: &Machine, deadline: &Deadline) -> Result<String, Failure> {
        let Self { options, files, .. } = self;
        let keys = (options.credential == CredentialKind::Certificate).then(Keys::generate).transpose()?;
        files.check_writable()?;
        // The secret is saved before it is sent. If the reply were lost, nothing else would get this machine back in.
        let secret = match machine {
            Machine::Renamed { is_back } => files.next_join_secret(*is_back)?,
            Machine::Same | Machine::Cloned => files.join_secret()?,
        };
        let request =
            JoinRequest { credential: options.credential, join_secret: Some(secret.clone()), ..JoinRequest::default() };
        let (reply, prover, roots) = retry::until(deadline, || {
            self.servers.first_answer(deadline, |server| {
                let reply = self.ask(server, request.clone(), keys.as_ref(), deadline)?;
                Ok((reply, self.provers.offered_by(server)?.1, server.roots.clone()))
            })
        })?;
        // If the clock is wrong, retry the check until it is corrected. Asking for more certificates would not help.
        let checked = retry::until(deadline, || check_reply::check(&reply, keys.as_ref(), Timestamp::now()))?;
        if files.has_kubeconfig() {
            restart::request(options, files)?;
        }
        files.learn_cas(&checked.ca_bundle, &roots, &options.discovery.digest()?)?;
        let mut earlier = Origin::read(files);
        if let Machine::Renamed { .. } = machine {
            files.take_new_identity(&secret)?;
            earlier.earlier_machine = earlier.machine;
        }
        Origin {
            earlier_machine: earlier.earlier_machine,
            api_server: Some(checked.api_server.to_string()),
            family: prover.family().to_owned(),
            machine: prover.machine_ids(deadline).into_iter().flatten().next().unwrap_or_default(),
            provider_id: checked.provider_id.clone(),
            servers: origin::digest_of_servers(options)?,
            has_joined: true,
        }
        .save(files)?;
        save_credentials::save(files, &checked, &options.kubelet)?;
        if options.force && keys.is_none() {
            files.retire_certificate()?;
        }
        restart::run_if_requested(options, files)?;
        Ok(format!("joined as {}; the {} is valid until {}", checked.node_name, options.credential, checked.expires_at))
    }

    /// Asks one server. If it wants other names in the CSRs, or a second round of proof, this asks again at once.
    fn ask(
        &self,
        server: &Server<'_>,
        mut request: JoinRequest,
        keys: Option<&Keys>,
        deadline: &Deadline,
    ) -> Result<JoinReply, AttemptError> {
        let (authorizer, prover) = self.provers.offered_by(server)?;
        request.authorizer = authorizer.to_owned();
        request.node_name = prover.node_name().map(ToString::to_string);
        let mut expected: Option<ExpectedCsr> = None;
        let mut challenge: Option<Challenge> = None;
        loop {
            // A challenge is for one set of CSRs, so they are not made again while it is being answered.
            if let Some(keys) = keys.filter(|_| challenge.is_none()) {
                keys.fill(&mut request, expected.as_ref())?;
            }
            request.challenge_state = challenge.as_ref().map(|challenge| challenge.state.clone());
            let binding = &|| Ok(request.binding(&server.info()?.cluster_name));
            let data = challenge.as_ref().map(|challenge| challenge.data.as_str());
            request.proof = prover.prove(&Attempt { binding, challenge: data, deadline })?;
            match server.post(JOIN_PATH, &request) {
                Err(AttemptError::Challenge(next)) if challenge.is_none() => challenge = Some(next),
                Err(AttemptError::Mismatch(names)) if expected.is_none() => {
                    expected = Some(names);
                    challenge = None;
                }
                answer => return answer,
            }
        }
    }

    /// Registers the join secret with the server, using the kubelet's certificate. An adopted node can then join again
    /// by itself once that certificate has expired.
    fn bind(&self, held: &InstalledCertificate, deadline: &Deadline) -> Result<String, Failure> {
        let request = serde_json::json!({ "joinSecret": self.files.join_secret()? });
        let servers = self.servers.as_node(held)?;
        let bound: Bound =
            retry::until(deadline, || servers.first_answer(deadline, |server| server.post(BIND_PATH, &request)))?;
        let kubelet = retry::until(deadline, || servers.first_answer(deadline, |server| server.get(KUBELET_PATH)))?;
        sync::apply_on_join(&self.files, &kubelet)?;
        self.files.save_name(&bound.node_name, &bound.provider_id)?;
        Ok(format!("the join secret of {} is bound", bound.node_name))
    }
}

/// Checks and installs certificates for `keys` that came by some other way than a server.
#[cfg(feature = "server")]
pub fn install(reply: &JoinReply, keys: &Keys, files: &NodeFiles) -> Result<(), Failure> {
    let _lock = files.try_lock()?.context("a node-join is running")?;
    let at_once = Deadline::after(Duration::ZERO);
    let checked = retry::until(&at_once, || check_reply::check(reply, Some(keys), Timestamp::now()))?;
    if files.saved_name().is_some_and(|(name, _)| name != checked.node_name) {
        Origin::discard(files)?;
    }
    // No server gave this API server, so `sync` must leave it alone.
    Origin { api_server: Some(String::new()), ..Origin::default() }.save(files)?;
    Ok(save_credentials::save(files, &checked, &super::kubelet_flags::KubeletFlags::default())?)
}
