//! The environment file from which the units take the flags that `install` was given.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory};

use crate::client::files::{Layout, under};
use crate::client::options::Options;
use crate::outbound::retry::Failure;
use crate::pki;
use crate::system::files::{self, PUBLIC};
use crate::text::{quoted, shell_word};

const ENVIRONMENT_FILE: &str = "/etc/node-authorizer/node-join.env";
const COPIED_CA: &str = "/etc/node-authorizer/installed-ca.crt";

pub struct SavedFlags {
    words: Vec<String>,
    /// The CAs, if their file may be gone later: it is outside `/etc`, or in the folder that kubeadm manages.
    ca_to_copy: Option<String>,
}

impl SavedFlags {
    pub fn new(options: &Options, given: &ArgMatches) -> Result<Self, Failure> {
        let mut saved = Self { words: Vec::new(), ca_to_copy: None };
        if let Some(file) = options.discovery.file()
            && !inside_root(&options.root, file)?
                .is_some_and(|path| path.starts_with("/etc") && !path.starts_with("/etc/kubernetes"))
        {
            saved.ca_to_copy = Some(pki::to_pem(&options.discovery.local_roots()?));
            saved.add("ca-file", COPIED_CA)?;
        }
        for argument in Options::command().get_arguments() {
            let id = argument.get_id().as_str();
            let is_given = given.value_source(id) == Some(ValueSource::CommandLine);
            let Some(flag) = argument.get_long().filter(|_| is_given) else { continue };
            for value in given.get_raw(id).into_iter().flatten() {
                match flag {
                    "root" | "bin-dir" | "keep-kubelet-unit" | "run-kubeadm" => {}
                    "ca-file" | "discovery-file" if saved.ca_to_copy.is_some() => {}
                    "force" | "bind-secret" | "restart-command" => {
                        return Err(Failure::Usage(format!("--{flag} is for one run, and cannot be installed")));
                    }
                    "ca-file" | "discovery-file" | "tls-cert" | "tls-key" => {
                        let path = inside_root(&options.root, Path::new(value))?.ok_or_else(|| {
                            Failure::Usage(format!("--{flag} must be under --root, or the machine will not have it"))
                        })?;
                        saved.add(flag, &path.to_string_lossy())?;
                    }
                    _ => saved.add(flag, &value.to_string_lossy())?,
                }
            }
        }
        if options.layout == Layout::KubeadmJoin {
            saved.words.push("--run-kubeadm".to_owned());
        }
        Ok(saved)
    }

    /// Returns whether anything changed.
    pub fn write(&self, root: &Path) -> Result<bool> {
        let has_new_ca = match &self.ca_to_copy {
            Some(pem) => files::update(&under(root, COPIED_CA), pem, PUBLIC)?,
            None => false,
        };
        let text = format!("NODE_JOIN_FLAGS=\"{}\"\n", self.words.join(" "));
        Ok(files::update(&under(root, ENVIRONMENT_FILE), &text, PUBLIC)? || has_new_ca)
    }

    /// Adds a flag, and refuses a value that systemd would change. It removes quotes twice: when it reads the file, and
    /// when it splits the variable into words.
    fn add(&mut self, flag: &str, value: &str) -> Result<(), Failure> {
        if value.contains(|c: char| c.is_control() || "\"'`$\\\u{fffd}".contains(c)) {
            return Err(Failure::Usage(format!(
                "--{flag} {} cannot be saved for the units: use UTF-8 with no quote, backslash, $ or control character",
                quoted(value)
            )));
        }
        self.words.extend([format!("--{flag}"), shell_word(value)]);
        Ok(())
    }
}

/// Returns whether there was anything to remove.
pub fn remove(root: &Path) -> Result<bool> {
    Ok(files::remove(&under(root, COPIED_CA))? | files::remove(&under(root, ENVIRONMENT_FILE))?)
}

/// The path that a file will have once the machine has booted from `root`, if it is under that.
fn inside_root(root: &Path, file: &Path) -> Result<Option<PathBuf>> {
    let absolute = |path: &Path| path::absolute(path).with_context(|| format!("cannot find {}", path.display()));
    Ok(absolute(file)?.strip_prefix(absolute(root)?).ok().map(|rest| Path::new("/").join(rest)))
}
