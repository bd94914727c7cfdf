//! `node-join`.

mod boot;
mod discovery;
mod install;
mod interrupted;
mod join;
mod kubelet_settings;
mod machine;
mod replies;
mod shipped;
mod stale_state;
