//! `node-join check`: tests the connection to each server.

use anyhow::anyhow;

use super::files::NodeFiles;
use super::options::Options;
use super::transport::Servers;
use crate::outbound::retry::{Deadline, Failure};
use crate::text::{printable, report};

/// Asks each server once, sends no proof, and writes nothing.
pub fn run(options: &Options) -> Result<String, Failure> {
    let deadline = Deadline::after(options.timeout);
    let files = NodeFiles::new(&options.root, options.layout);
    let servers = Servers::new(options, files.learnt_cas(&options.discovery.digest()?))?;
    let mut failed = 0;
    for url in &options.servers {
        match servers.verified(url, &deadline).and_then(|server| server.info().cloned()) {
            Ok(info) => report(printable(&format!(
                "node-join: {url}: verified; cluster {}, version {}, authorizers {}; it sees this machine as {}",
                info.cluster_name,
                info.version,
                info.authorizers.join(", "),
                info.source_address
            ))),
            Err(error) => {
                failed += 1;
                report(format_args!("node-join: {}", error.into_message()));
            }
        }
    }
    if failed > 0 {
        return Err(anyhow!("{failed} of {} servers cannot be used", options.servers.len()).into());
    }
    Ok("every server can be reached".to_owned())
}
