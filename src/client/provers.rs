//! Chooses how this machine proves what it is.

use std::path::Path;

use super::files::STATE;
use super::options::{AUTO, Options};
use super::transport::Server;
use crate::authorizers::{PROVERS, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Failure};
use crate::text::printable;

/// The ways in which this machine can prove itself, in order of preference. A run that proves nothing has none.
#[derive(Default)]
pub struct Provers(Vec<(&'static str, Box<dyn Prover>)>);

impl Provers {
    pub fn new(options: &Options) -> Result<Self, Failure> {
        Self::on_machine(options, Path::new("/sys"))
    }

    /// Returns the first prover whose authorizer the server has on. The server is asked only if there is a choice.
    pub fn offered_by(&self, server: &Server<'_>) -> Result<(&'static str, &dyn Prover), AttemptError> {
        if let [(name, prover)] = self.0.as_slice() {
            return Ok((name, prover.as_ref()));
        }
        let offered = &server.info()?.authorizers;
        let found = self.0.iter().find(|(name, _)| offered.iter().any(|offered| offered == name));
        found.map(|(name, prover)| (*name, prover.as_ref())).ok_or_else(|| {
            AttemptError::Final(Failure::Usage(format!(
                "this machine can use the authorizer {}, and {} offers only {}; turn one on in the server's config",
                self.names().join(" or "),
                server.url,
                printable(&offered.join(", "))
            )))
        })
    }

    /// The one that identifies machines of this family, such as `aws`.
    pub fn of_family(&self, family: &str) -> Option<&dyn Prover> {
        self.0.iter().map(|(_, prover)| prover.as_ref()).find(|prover| prover.family() == family)
    }

    /// The prover, if there is no choice.
    pub fn only(&self) -> Option<&dyn Prover> {
        self.0.first().filter(|_| self.0.len() == 1).map(|(_, prover)| prover.as_ref())
    }

    /// What the admin approves this machine by.
    pub fn fingerprint(options: &Options) -> Result<String, Failure> {
        let fingerprint = Self::new(options).ok().and_then(|provers| provers.only()?.fingerprint());
        let advice = || Failure::Usage("give --authorizer approval, or --authorizer tpm".to_owned());
        Ok(fingerprint.ok_or_else(advice)??)
    }

    fn on_machine(options: &Options, sys: &Path) -> Result<Self, Failure> {
        let context = ProverContext {
            sys,
            state: &options.root.join(STATE),
            flags: &options.prover_flags.0,
            node_name: options.node_name.as_ref(),
            tls_certificate: options.tls_cert.as_deref(),
        };
        let given_flag = |entry: &ProverEntry| {
            (entry.flags)().into_iter().find(|flag| context.flags.contains_id(flag.get_id().as_str()))
        };
        let is_wanted = |(name, entry): &&(&str, ProverEntry)| match options.authorizer.as_str() {
            AUTO => (entry.fits)(&context) || given_flag(entry).is_some(),
            chosen => chosen == *name,
        };
        let mut wanted: Vec<_> = PROVERS.iter().filter(is_wanted).collect();
        if wanted.is_empty() {
            let why = "this machine's DMI data names neither AWS, Google Compute Engine nor Azure; give --authorizer";
            return Err(Failure::Usage(why.to_owned()));
        }
        for (owner, entry) in PROVERS {
            let Some(flag) = given_flag(entry) else { continue };
            wanted.retain(|(name, _)| name == owner);
            if wanted.is_empty() {
                let flag = flag.get_long().unwrap_or_default();
                return Err(Failure::Usage(format!("--{flag} is for --authorizer {owner} only")));
            }
        }
        let mut provers = Vec::new();
        for (name, entry) in wanted {
            let prover = (entry.build)(&context)?;
            if options.node_name.is_some() && prover.node_name().is_none() {
                let why = format!("--node-name is for alwaysallow only: with {name}, the server picks the name");
                return Err(Failure::Usage(why));
            }
            provers.push((*name, prover));
        }
        Ok(Self(provers))
    }

    fn names(&self) -> Vec<&'static str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn auto_tells_the_clouds_from_each_other_and_from_the_rest() {
        let options = Options::parse_from(["node-join", "--server", "https://join.test", "--ca-file", "ca.crt"]);
        for (field, text, expected) in [
            ("sys_vendor", "Amazon EC2\n", "aws aws-sts"),
            ("bios_version", "4.11.amazon\n", "aws aws-sts"),
            ("product_name", "Google Compute Engine\n", "gce"),
            // A Chromebook.
            ("sys_vendor", "Google\n", ""),
            ("sys_vendor", "Xen\n", ""),
        ] {
            let sys = tempfile::tempdir().unwrap();
            crate::system::files::write(&sys.path().join("class/dmi/id").join(field), text, 0o644).unwrap();
            let names = Provers::on_machine(&options, sys.path()).map(|provers| provers.names()).unwrap_or_default();
            assert_eq!(names.join(" "), expected, "{text}");
        }
    }
}
