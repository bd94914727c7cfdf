//! `node-join`.

mod boot;
mod discovery;
mod install;
mod join;
mod kubelet_settings;
mod replies;
mod shipped;
mod stale_state;
