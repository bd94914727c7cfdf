//! The programs, tested from outside. `tests/run` skips a tier by its module's name, such as `cluster`.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::string_slice, clippy::unwrap_used)]

#[macro_use]
mod support;

mod admin;
mod aws_batching;
mod aws_documents;
mod aws_instances;
mod aws_signed;
mod aws_sts;
mod bad_configs;
mod bad_requests;
mod certificates;
mod chart;
mod client;
mod client_boot;
mod client_discovery;
mod client_replies;
mod cluster;
mod config_commands;
mod connections;
mod demo;
mod explain;
mod faults;
mod gce_instances;
mod gce_keys;
mod gce_tokens;
mod issue;
mod kubelet;
mod kubelet_settings;
mod ledger_file;
mod linters;
mod logging;
mod metrics;
mod model;
mod moto;
mod mutual_tls;
mod openapi;
mod overload;
mod own_certificate;
mod ownership;
mod proxies;
mod released;
mod reload;
mod replacement;
mod rules;
mod secrecy;
mod signing_ca;
mod trust;
mod webhook;
mod when;
mod x509;
