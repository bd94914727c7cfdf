//! The environment file from which the units take the flags that `install` was given.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap::parser::ValueSource;

use crate::client::disk::DiskState;
use crate::client::files::Layout;
use crate::client::options::Options;
use crate::outbound::retry::Failure;
use crate::pki;
use crate::system::files::PUBLIC;
use crate::text::{quoted, shell_word};

pub const ENVIRONMENT_FILE: &str = "/etc/node-authorizer/node-join.env";
pub const COPIED_CA: &str = "/etc/node-authorizer/installed-ca.crt";

/// Stages the flags, and a copy of the CAs if their file may be gone later: it is outside `/etc`, or in the folder that
/// kubeadm manages.
pub fn save(options: &Options, disk: &mut DiskState) -> Result<(), Failure> {
    let mut words = Vec::new();
    let ca_file = options.discovery.file().map(|file| inside_root(&options.root, file)).transpose()?;
    let is_lasting = |path: PathBuf| path.starts_with("/etc") && !path.starts_with("/etc/kubernetes");
    let copies_ca = ca_file.is_some_and(|path| !path.is_some_and(is_lasting));
    if copies_ca {
        disk.write(COPIED_CA, pki::to_pem(&options.discovery.local_roots()?), PUBLIC);
        words.push(word("ca-file", COPIED_CA)?);
    }
    for argument in Options::command().get_arguments() {
        let id = argument.get_id().as_str();
        let is_given = options.given.value_source(id) == Some(ValueSource::CommandLine);
        let Some(flag) = argument.get_long().filter(|_| is_given) else { continue };
        for value in options.given.get_raw(id).into_iter().flatten() {
            match flag {
                "root" | "bin-dir" | "keep-kubelet-unit" | "run-kubeadm" => {}
                "ca-file" | "discovery-file" if copies_ca => {}
                "force" | "bind-secret" | "restart-command" => {
                    return Err(Failure::Usage(format!("--{flag} is for one run, and cannot be installed")));
                }
                "ca-file" | "discovery-file" | "tls-cert" | "tls-key" => {
                    let path = inside_root(&options.root, Path::new(value))?.ok_or_else(|| {
                        Failure::Usage(format!("--{flag} must be under --root, or the machine will not have it"))
                    })?;
                    words.push(word(flag, &path.to_string_lossy())?);
                }
                _ => words.push(word(flag, &value.to_string_lossy())?),
            }
        }
    }
    words.extend((options.layout == Layout::KubeadmJoin).then(|| "--run-kubeadm".to_owned()));
    disk.write(ENVIRONMENT_FILE, format!("NODE_JOIN_FLAGS=\"{}\"\n", words.join(" ")), PUBLIC);
    Ok(())
}

/// Refuses a value that systemd would change. It removes quotes twice: when it reads the file, and when it splits the
/// variable into words.
fn word(flag: &str, value: &str) -> Result<String, Failure> {
    if value.contains(|c: char| c.is_control() || "\"'`$\\\u{fffd}".contains(c)) {
        return Err(Failure::Usage(format!(
            "--{flag} {} cannot be saved for the units: use UTF-8 with no quote, backslash, $ or control character",
            quoted(value)
        )));
    }
    Ok(format!("--{flag} {}", shell_word(value)))
}

/// The path that a file will have once the machine has booted from `root`, if it is under that.
fn inside_root(root: &Path, file: &Path) -> Result<Option<PathBuf>> {
    let absolute = |path: &Path| path::absolute(path).with_context(|| format!("cannot find {}", path.display()));
    Ok(absolute(file)?.strip_prefix(absolute(root)?).ok().map(|rest| Path::new("/").join(rest)))
}
