//! Against a real control plane.

mod adoption;
mod brake;
mod ca_rotation;
mod clocks;
mod doctor;
mod foreign_nodes;
mod identities;
pub mod kops;
mod kubelet_requests;
mod kubernetes_signer;
mod outages;
mod records;
mod renewals;
mod replicas;
mod restore;
mod stale_nodes;
mod token_guard;
mod tokens;
mod watches;
mod why;
mod wide_commands;
