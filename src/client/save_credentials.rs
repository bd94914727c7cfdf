//! Stages the edits that put credentials where the kubelet reads them, put back what is lost, and take them away.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::check_reply::Credential;
use super::disk::{DiskState, LONGEST_TOKEN_WAIT};
use super::files::*;
use super::journal::Edit;
use super::kubeadm;
use super::kubelet_flags::KubeletFlags;
use crate::pki;
use crate::system::files::{PRIVATE, PUBLIC};
use crate::wire::{JoinReply, Kubelet, ProviderId, Secret, kubeconfig};

/// A token is kept for this long at least, because this machine's clock may be wrong.
const SHORTEST_TOKEN_WAIT: SignedDuration = SignedDuration::from_mins(1);

/// The client pair comes last, so that a kubelet which starts meanwhile finds everything that goes with it.
pub fn save(disk: &mut DiskState, reply: &JoinReply, credential: &Credential, flags: &KubeletFlags) -> Result<()> {
    let bundle = pki::to_pem(&pki::certificates(&reply.ca_bundle)?);
    save_name(disk, reply.node_name.as_str(), &reply.provider_id);
    let earlier = pki::certificates(disk.text(CLUSTER_CA).unwrap_or_default()).unwrap_or_default();
    update_kubeadms_cas(disk, &earlier, &pki::certificates(&bundle)?);
    disk.write(CLUSTER_CA, &bundle, PUBLIC);
    if disk.awaits_kubeadm() {
        disk.write(kubeadm::CONFIG, kubeadm::config(reply, flags)?, PRIVATE);
    }
    match credential {
        Credential::Token(token) => {
            // kubeadm writes the bootstrap kubeconfig itself, and refuses a machine that already has one.
            let path = if disk.awaits_kubeadm() { kubeadm::DISCOVERY } else { disk.layout.bootstrap_kubeconfig() };
            disk.write(path, kubeconfig::with_token(&reply.api_server, &bundle, token)?, PRIVATE);
            let now = Timestamp::now();
            let wait = reply.expires_at.duration_since(now).clamp(SHORTEST_TOKEN_WAIT, LONGEST_TOKEN_WAIT);
            disk.write(TOKEN_DUE, format!("{:.0}\n", now.checked_add(wait)?), PUBLIC);
        }
        Credential::Certificates { client, serving } => {
            // Under `--root`, use a relative path. It works both now and once the machine has booted from that root.
            let pair = match disk.layout {
                _ if disk.is_live() => CLIENT_PAIR.to_owned(),
                Layout::Kops => "pki/kubelet-client-current.pem".to_owned(),
                // kubeadm reads its discovery file on the machine itself.
                _ if disk.kubeconfig_path() == kubeadm::DISCOVERY => CLIENT_PAIR.to_owned(),
                Layout::Kubeadm | Layout::KubeadmJoin => format!("../..{CLIENT_PAIR}"),
            };
            let text = kubeconfig::with_certificate(&reply.api_server, &bundle, &pair)?;
            disk.write(disk.kubeconfig_path(), text, PRIVATE);
            disk.remove(&[TOKEN_DUE]);
            if let Some(pair) = serving {
                store(disk, "kubelet-server", pair, OWN_SUFFIX);
                link_serving_pair(disk);
            } else {
                // The rule no longer gives a serving certificate. If ours were left here, every run would ask again.
                disk.remove(&disk.serving.own_links.clone());
            }
            store_client_pair(disk, client);
        }
    }
    Ok(())
}

/// Checks and saves certificates for `keys` that came by some other way than a server.
#[cfg(feature = "server")]
pub fn save_issued(reply: &JoinReply, keys: &super::keys::Keys, root: &std::path::Path, layout: Layout) -> Result<()> {
    let (mut disk, _lock) = DiskState::open(root, layout)?;
    anyhow::ensure!(!disk.is_in_use, "a node-join is running");
    let credential = super::check_reply::check(reply, Some(keys), Timestamp::now());
    let credential = credential.map_err(|error| anyhow::Error::msg(error.into_message()))?;
    if disk.variable("NODE_NAME=").is_some_and(|name| name != reply.node_name.as_str()) {
        discard_identity(&mut disk);
    }
    // No server gave this API server, so `sync` must leave it alone.
    let owner = super::owner::DiskOwner { api_server: Some(String::new()), ..Default::default() };
    disk.write(OWNER, owner.to_json()?, PUBLIC);
    super::sync::take_from_join(&mut disk, &Kubelet::default());
    save(&mut disk, reply, &credential, &KubeletFlags::default())?;
    disk.commit(JOURNAL, "saved the certificates that were issued", false)
}

pub fn save_name(disk: &mut DiskState, name: &str, provider_id: &ProviderId) {
    disk.write(NODE_ENV, format!("NODE_NAME={name}\nPROVIDER_ID={provider_id}\n"), PUBLIC);
}

/// Puts back the files that the kubelet's unit reads, as far as that can be done with no server.
pub fn restore(disk: &mut DiskState, node: &str, cluster_cas: &[pki::Certificate]) -> Result<()> {
    if disk.variable("NODE_NAME=") != Some(node) {
        let name: crate::wire::NodeName = node.parse().map_err(anyhow::Error::msg)?;
        save_name(disk, name.as_str(), &disk.owner.provider_id.clone());
    }
    // The next `sync` fetches the real settings.
    if !disk.has(SETTINGS) {
        disk.write(SETTINGS, Kubelet::default().drop_in(), PRIVATE);
    }
    if !cluster_cas.is_empty() && pki::certificates(disk.text(CLUSTER_CA).unwrap_or_default()).is_err() {
        disk.write(CLUSTER_CA, pki::to_pem(cluster_cas), PUBLIC);
    }
    if disk.serving.lacks_link {
        link_serving_pair(disk);
    }
    Ok(())
}

/// Removes everything that makes this a particular node: its keys, tokens, name and join secret.
pub fn discard_identity(disk: &mut DiskState) {
    let layout = disk.layout;
    disk.remove(&[layout.kubeconfig(), &format!("{}.old", layout.kubeconfig()), layout.bootstrap_kubeconfig()]);
    remove_pairs(disk, |name| name.starts_with("kubelet"));
    disk.remove(&[JOIN_SECRET, kubeadm::DISCOVERY, TOKEN_DUE, NODE_ENV, OWNER]);
    // Without this file, `kubeadm join` is run again.
    disk.remove((layout == Layout::KubeadmJoin).then_some(KUBEADM_FLAGS).as_slice());
    disk.owner = Default::default();
}

pub fn store_client_pair(disk: &mut DiskState, pair: &Secret) {
    store(disk, "kubelet-client", pair, OWN_SUFFIX);
}

/// A pair that the kubelet renews by itself stays the kubelet's.
pub fn replace_serving_pair(disk: &mut DiskState, pair: &Secret) {
    let suffix = if disk.serving.own_links.contains(&SERVING_PAIR) { OWN_SUFFIX } else { ".pem" };
    store(disk, "kubelet-server", pair, suffix);
}

/// Puts `cas` in place of `earlier` in kubeadm's copy, and keeps any that the admin has added. A control-plane node's is
/// left alone, and so is one that has none of either.
pub fn update_kubeadms_cas(disk: &mut DiskState, earlier: &[pki::Certificate], cas: &[pki::Certificate]) {
    let copy = pki::certificates(disk.text(KUBEADM_CA).unwrap_or_default()).unwrap_or_default();
    let added: Vec<_> = copy.iter().filter(|ca| !earlier.contains(ca) && !cas.contains(ca)).collect();
    let is_current = cas.iter().all(|ca| copy.contains(ca)) && copy.len() == cas.len() + added.len();
    let has_key = under(&disk.root, KUBEADM_CA).with_extension("key").exists();
    if disk.has(KUBEADM_FLAGS) && !has_key && added.len() < copy.len() && !is_current {
        disk.write(KUBEADM_CA, pki::to_pem(cas.iter().chain(added)), PUBLIC);
    }
}

fn link_serving_pair(disk: &mut DiskState) {
    SERVING_LINKS.iter().for_each(|link| disk.stage(link, Edit::Link(SERVING_TARGET.to_owned())));
}

/// Stores a pair as the kubelet does. The kubelet can rotate it only if `-current.pem` is a symbolic link.
fn store(disk: &mut DiskState, prefix: &str, pair: &Secret, suffix: &str) {
    let name = format!("{prefix}-{}{suffix}", Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
    disk.write(&format!("{PKI}/{name}"), pair.expose(), PRIVATE);
    disk.stage(&format!("{PKI}/{prefix}-current.pem"), Edit::Link(name.clone()));
    remove_pairs(disk, |other| other != name && other.starts_with(prefix) && other.ends_with(OWN_SUFFIX));
}

fn remove_pairs(disk: &mut DiskState, is_unwanted: impl Fn(&str) -> bool) {
    for name in disk.pki_names.clone().iter().filter(|name| is_unwanted(name)) {
        disk.remove(&[&format!("{PKI}/{name}")]);
    }
}
