//! Asks a server for credentials, or to bind the join secret, and stages the edits that its answer calls for.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;

use super::certificate::InstalledCertificate;
use super::disk::DiskState;
use super::files::{CLIENT_PAIR, JOIN_SECRET, LEARNT_CAS, OWNER, under};
use super::journal::Edit;
use super::keys::Keys;
use super::options::Options;
use super::owner::{self, DiskOwner, IdentityChange};
use super::provers::Provers;
use super::transport::{Server, Servers};
use super::{check_reply, save_credentials, sync};
use crate::authorizers::Attempt;
use crate::outbound::retry::{self, AttemptError, Deadline, Failure};
use crate::pki::random;
use crate::system::files::{self, PRIVATE, PUBLIC};
use crate::wire::{Challenge, CredentialKind, ExpectedCsr, JOIN_PATH, JoinReply, JoinRequest, JoinSecret, Reason};

/// The secrets of a machine that is renamed: the one for its new name, and the one that it had for its last.
const NEXT_SECRET: &str = "/var/lib/node-authorizer/join-secret.next";
const EARLIER_SECRET: &str = "/var/lib/node-authorizer/join-secret.earlier";

/// Joins, with a new secret if the admin has voided the old. Without `takes_settings`, they are left to `sync`.
pub fn join(
    options: &Options,
    provers: &Provers,
    disk: &mut DiskState,
    takes_settings: bool,
    deadline: &Deadline,
) -> Result<String, Failure> {
    let servers = Servers::new(options, disk.text(LEARNT_CAS))?;
    let keys = (options.credential == CredentialKind::Certificate).then(Keys::generate).transpose()?;
    // Check first that the credentials can be saved, since each that cannot still counts against this machine.
    for folder in [CLIENT_PAIR, disk.layout.kubeconfig()].map(|file| under(&disk.root, file).with_file_name("")) {
        let probe = fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)?.write_all(b"probe"));
        probe.with_context(|| format!("cannot write in {}", folder.display()))?;
    }
    let (is_rename, secret_file) = match disk.identity {
        IdentityChange::Rename { is_back } => (true, if is_back { EARLIER_SECRET } else { NEXT_SECRET }),
        IdentityChange::None | IdentityChange::Clone => (false, JOIN_SECRET),
    };
    let secret_file = under(&disk.root, secret_file);
    let request = || {
        let join_secret = Some(read_or_make_secret(&secret_file)?);
        let request = JoinRequest { credential: options.credential, join_secret, ..JoinRequest::default() };
        servers.until_answer(deadline, |server| {
            let reply = ask(provers, server, request.clone(), keys.as_ref(), deadline)?;
            Ok((reply, provers.offered_by(server)?.1, server.roots.clone()))
        })
    };
    let (reply, prover, roots) = match request() {
        Err(Failure::Denied { reason: Some(Reason::SecretVoided), .. }) if !is_rename => {
            files::write(&secret_file, "", PRIVATE)?;
            request()?
        }
        outcome => outcome?,
    };
    // If the clock is wrong, retry the check until it is corrected. Asking for more certificates would not help.
    let credential = retry::until(deadline, || check_reply::check(&reply, keys.as_ref(), Timestamp::now()))?;

    let owner = DiskOwner {
        earlier_machine: if is_rename { &disk.owner.machine } else { &disk.owner.earlier_machine }.clone(),
        api_server: Some(reply.api_server.to_string()),
        family: prover.family().to_owned(),
        machine: prover.machine_ids(deadline).into_iter().flatten().next().unwrap_or_default(),
        provider_id: reply.provider_id.clone(),
        servers: owner::digest_of_servers(options)?,
        has_joined: true,
    };
    if is_rename {
        let earlier = read_or_make_secret(&under(&disk.root, JOIN_SECRET))?;
        save_credentials::discard_identity(disk);
        disk.write(EARLIER_SECRET, earlier.expose(), PRIVATE);
        disk.write(JOIN_SECRET, read_or_make_secret(&secret_file)?.expose(), PRIVATE);
        disk.remove(&[NEXT_SECRET]);
    }
    if let Some(text) = options.discovery.learn(&reply.ca_bundle, &roots)? {
        disk.write(LEARNT_CAS, text, PUBLIC);
    }
    disk.write(OWNER, owner.to_json()?, PUBLIC);
    if takes_settings {
        sync::take_from_join(disk, &reply.kubelet.clone().unwrap_or_default());
    }
    save_credentials::save(disk, &reply, &credential)?;
    if options.force && keys.is_none() && !is_rename {
        // A kubelet ignores its bootstrap kubeconfig while it has a certificate that has not expired.
        [disk.layout.kubeconfig(), CLIENT_PAIR].iter().for_each(|path| disk.stage(path, Edit::MoveAside));
    }
    Ok(format!("joined as {}; the {} is valid until {}", reply.node_name, options.credential, reply.expires_at))
}

/// Registers the join secret with the server, using the kubelet's certificate. An adopted node can then join again by
/// itself once that certificate has expired.
pub fn bind(
    options: &Options,
    disk: &mut DiskState,
    certificate: &InstalledCertificate,
    deadline: &Deadline,
) -> Result<String, Failure> {
    let servers = Servers::new(options, disk.text(LEARNT_CAS))?.as_node(certificate)?;
    let bound = sync::show_secret(&servers, &read_or_make_secret(&under(&disk.root, JOIN_SECRET))?, deadline)?;
    let settings = sync::fetch(&servers, disk, deadline)?;
    sync::take_from_join(disk, &settings);
    save_credentials::save_name(disk, bound.node_name.as_str(), &bound.provider_id);
    Ok(format!("the join secret of {} is bound", bound.node_name))
}

/// Asks one server. If it wants other names in the CSRs, or a second round of proof, this asks again at once.
fn ask(
    provers: &Provers,
    server: &Server<'_>,
    mut request: JoinRequest,
    keys: Option<&Keys>,
    deadline: &Deadline,
) -> Result<JoinReply, AttemptError> {
    let (authorizer, prover) = provers.offered_by(server)?;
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

/// A new secret is saved before it is sent. If the reply were lost, nothing else would get this machine back in.
fn read_or_make_secret(path: &Path) -> Result<JoinSecret> {
    let mut text = match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        other => other.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if text.trim().is_empty() {
        text = hex::encode(random::<32>()?) + "\n";
        files::write(path, &text, PRIVATE)?;
    }
    text.trim().parse().map_err(|error| anyhow!("{}: {error}; restore the file, or remove it", path.display()))
}
