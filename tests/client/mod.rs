//! `node-join`.

mod boot;
mod discovery;
mod install;
mod interrupted;
mod join;
mod kubelet_settings;
mod machine;
mod replies;
mod rotation;
mod shipped;
mod stale_state;
