//! `node-join check`: tests the connection to each server.

use anyhow::anyhow;

use super::files::{LEARNT_CAS, under};
use super::options::Options;
use super::transport::Servers;
use crate::outbound::retry::{Deadline, Failure};
use crate::text::{printable, report};
use crate::wire::Info;

/// Asks each server once, sends no proof, and writes nothing.
pub fn run(options: &Options) -> Result<String, Failure> {
    let deadline = Deadline::after(options.timeout);
    let learnt = std::fs::read_to_string(under(&options.root, LEARNT_CAS)).ok();
    let servers = Servers::new(options, learnt.as_deref())?;
    let mut failed = 0;
    for url in &options.servers {
        let info = servers.verified(url, &deadline).and_then(|server| server.info().cloned());
        failed += usize::from(info.is_err());
        match info {
            Ok(Info { cluster_name, version, authorizers, source_address, .. }) => report(printable(&format!(
                "node-join: {url}: verified; cluster {cluster_name}, version {version}, authorizers {}; it sees this \
                 machine as {source_address}",
                authorizers.join(", ")
            ))),
            Err(error) => report(format_args!("node-join: {}", error.into_message())),
        }
    }
    if failed > 0 {
        return Err(anyhow!("{failed} of {} servers cannot be used", options.servers.len()).into());
    }
    Ok("every server can be reached".to_owned())
}
