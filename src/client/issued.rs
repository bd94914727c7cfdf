//! Checks and saves certificates that came straight from the CA, with no server.

use std::path::Path;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::check_reply::check;
use super::disk::DiskState;
use super::files::{JOURNAL, Layout, OWNER};
use super::keys::Keys;
use super::owner::DiskOwner;
use super::save_credentials::{discard_identity, save};
use super::sync;
use crate::system::files::PUBLIC;
use crate::wire::{JoinReply, Kubelet};

pub fn save_issued(reply: &JoinReply, keys: &Keys, root: &Path, layout: Layout) -> Result<()> {
    let (mut disk, _lock) = DiskState::open(root, layout)?;
    ensure!(!disk.is_in_use, "a node-join is running");
    let credential = check(reply, Some(keys), Timestamp::now());
    let credential = credential.map_err(|error| anyhow::Error::msg(error.into_message()))?;
    if disk.variable("NODE_NAME=").is_some_and(|name| name != reply.node_name.as_str()) {
        discard_identity(&mut disk);
    }
    // No server gave this API server, so `sync` must leave it alone.
    let owner = DiskOwner { api_server: Some(String::new()), ..Default::default() };
    disk.write(OWNER, owner.to_json()?, PUBLIC);
    sync::take_from_join(&mut disk, &Kubelet::default());
    save(&mut disk, reply, &credential)?;
    disk.commit(JOURNAL, "saved the certificates that were issued", false)
}
