//! Stages the edits that put credentials where the kubelet reads them, put back what is lost, and take them away.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::check_reply::Credential;
use super::disk::{DiskState, LONGEST_TOKEN_WAIT};
use super::files::*;
use super::journal::Edit;
use super::kubeadm;
use crate::pki;
use crate::system::files::{PRIVATE, PUBLIC};
use crate::wire::{JoinReply, Kubelet, ProviderId, Secret, kubeconfig};

/// A token is kept for this long at least, because this machine's clock may be wrong.
const SHORTEST_TOKEN_WAIT: SignedDuration = SignedDuration::from_mins(1);

/// The client pair comes last, so that a kubelet which starts meanwhile finds everything that goes with it.
pub fn save(disk: &mut DiskState, reply: &JoinReply, credential: &Credential) -> Result<()> {
    let bundle = pki::to_pem(&pki::certificates(&reply.ca_bundle)?);
    save_name(disk, reply.node_name.as_str(), &reply.provider_id);
    let earlier = pki::certificates(disk.text(CLUSTER_CA).unwrap_or_default()).unwrap_or_default();
    kubeadm::update_cas(disk, &earlier, &pki::certificates(&bundle)?);
    disk.write(CLUSTER_CA, &bundle, PUBLIC);
    kubeadm::save_config(disk)?;
    match credential {
        Credential::Token(token) => {
            // kubeadm writes the bootstrap kubeconfig itself, and refuses a machine that already has one.
            let path = if disk.awaits_kubeadm() { KUBEADM_DISCOVERY } else { disk.layout.bootstrap_kubeconfig() };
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
                _ if disk.kubeconfig_path() == KUBEADM_DISCOVERY => CLIENT_PAIR.to_owned(),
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
    disk.remove(&[JOIN_SECRET, KUBEADM_DISCOVERY, TOKEN_DUE, NODE_ENV, OWNER]);
    // Without this file, `kubeadm join` is run again.
    if layout == Layout::KubeadmJoin {
        disk.remove(&[KUBEADM_FLAGS]);
        kubeadm::remove_own_cas(disk);
    }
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
