//! Writes the credentials of a checked reply where the kubelet reads them.

use std::fs;

use anyhow::Result;
use jiff::Timestamp;

use super::check_reply::{Checked, Credential};
use super::files::{NodeFiles, OWN_SUFFIX};
use super::kubelet_flags::KubeletFlags;
use super::{kubeadm, sync};
use crate::system::files::{self, PRIVATE, PUBLIC};
use crate::wire::{Secret, kubeconfig};

/// The file that makes the credentials count as valid is written last, so a run that is cut short is simply repeated.
pub fn save(node: &NodeFiles, reply: &Checked, flags: &KubeletFlags) -> Result<()> {
    node.save_name(&reply.node_name, &reply.provider_id)?;
    sync::apply_on_join(node, &reply.kubelet)?;
    files::write(&node.cluster_ca(), &reply.ca_bundle, PUBLIC)?;
    match &reply.credential {
        Credential::Token(token) => {
            let text = kubeconfig::with_token(&reply.api_server, &reply.ca_bundle, token)?;
            if node.awaits_kubeadm() {
                // kubeadm writes the bootstrap kubeconfig itself, and refuses a machine that already has one.
                kubeadm::write(node.state(), reply, &text, flags)?;
            } else {
                files::write(node.bootstrap_kubeconfig(), &text, PRIVATE)?;
            }
            node.note_token(reply.expires_at)
        }
        Credential::Certificates { client, serving } => {
            let path = format!("{}/kubelet-client-current.pem", node.pki_reference);
            let text = kubeconfig::with_certificate(&reply.api_server, &reply.ca_bundle, &path)?;
            files::write(node.kubeconfig(), &text, PRIVATE)?;
            save_serving(node, serving.as_ref())?;
            store(node, "kubelet-client", client)
        }
    }
}

pub fn link_serving_pair(node: &NodeFiles) -> Result<()> {
    node.serving_links().iter().try_for_each(|link| files::link(link, "kubelet-server-current.pem"))
}

fn save_serving(node: &NodeFiles, pair: Option<&Secret>) -> Result<()> {
    if let Some(pair) = pair {
        store(node, "kubelet-server", pair)?;
        return link_serving_pair(node);
    }
    // The rule no longer gives a serving certificate. If ours were left here, every run would ask again.
    if node.own_serving_pair().is_some() || !node.serving_pair().exists() {
        for link in node.own_serving_links().iter().chain([&node.serving_pair()]).filter(|path| path.is_symlink()) {
            files::remove(link)?;
        }
    }
    Ok(())
}

/// Stores a pair as the kubelet does. The kubelet can rotate it only if `-current.pem` is a symbolic link.
fn store(node: &NodeFiles, prefix: &str, pair: &Secret) -> Result<()> {
    let name = format!("{prefix}-{}{OWN_SUFFIX}", Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
    files::write(&node.pki.join(&name), pair.expose(), PRIVATE)?;
    files::link(&node.pki.join(format!("{prefix}-current.pem")), &name)?;
    let is_earlier = |other: &str| other != name && other.starts_with(prefix) && other.ends_with(OWN_SUFFIX);
    for entry in fs::read_dir(&node.pki)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_earlier)) {
        // Ignore errors, because leaving an old key does less harm than failing the run here.
        let _ = fs::remove_file(entry.path());
    }
    Ok(())
}
