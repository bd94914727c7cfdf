//! Finds the container runtime, and asks it for its cgroup driver. Pods fail if the kubelet's differs, and containerd 1.x
//! cannot tell the kubelet itself.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};

use crate::client::disk::DiskState;
use crate::client::files::{find_program, followed};
use crate::client::kubelet_flags::CgroupDriver;
use crate::client::options::Options;
use crate::text::{printable, report};

/// Where containerd's config is: the usual place, and then Flatcar's.
const CONTAINERD_CONFIGS: [&str; 2] = ["/etc/containerd/config.toml", "/usr/share/containerd/config.toml"];

/// The plug-in that has the runtimes' settings, in containerd 2 and in containerd 1.
const CRI_PLUGINS: [&str; 2] = ["io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri"];

/// The runtimes that kubeadm knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Containerd,
    CriO,
    Docker,
}

impl Runtime {
    const ALL: [Self; 3] = [Self::Containerd, Self::CriO, Self::Docker];

    /// The one that the flags name, or else the one that listens, or else the one that is installed.
    pub fn find(options: &Options, disk: &DiskState) -> Option<Self> {
        let kubelet_args = options.kubelet.kubelet_args.iter().filter(|it| it.name == "container-runtime-endpoint");
        let kubeadm_args =
            options.kubeadm_args.iter().filter(|it| it.starts_with("--cri-socket") || it.ends_with(".sock"));
        if let Some(given) = kubelet_args.map(|it| &it.value).chain(kubeadm_args).next_back() {
            return Self::ALL.into_iter().find(|runtime| given.contains(runtime.program()));
        }
        let listens = |runtime: &Self| disk.is_live() && UnixStream::connect(runtime.socket()).is_ok();
        let mut found: Vec<Self> = Self::ALL.into_iter().filter(listens).collect();
        if found.is_empty() {
            found.extend(Self::ALL.into_iter().filter(|runtime| runtime.is_installed(&disk.root)));
        }
        // Docker brings a containerd of its own, which serves no kubelet.
        if found.len() > 1 && containerd_config(disk).is_ok_and(|config| !serves_kubelets(&config)) {
            found.retain(|runtime| *runtime != Self::Containerd);
        }
        if let [first, _, ..] = found.as_slice() {
            let names: Vec<&str> = found.iter().map(|runtime| runtime.program()).collect();
            report(format_args!(
                "node-join: warning: this machine has {}, and {} is assumed; name one with \
                 --kubelet-arg=--container-runtime-endpoint=unix://SOCKET, or for kubeadm --kubeadm-arg=--cri-socket=unix://SOCKET",
                names.join(" and "),
                first.program()
            ));
        }
        found.first().copied()
    }

    pub fn socket(self) -> &'static str {
        match self {
            Self::Containerd => "/run/containerd/containerd.sock",
            Self::CriO => "/run/crio/crio.sock",
            Self::Docker => "/run/cri-dockerd.sock",
        }
    }

    /// Only the runtime knows its defaults and follows its imports, so it is asked, and its files are not read.
    pub fn cgroup_driver(self, disk: &DiskState) -> Result<CgroupDriver> {
        let uses_systemd = match self {
            Self::Containerd => containerd_uses_systemd(&containerd_config(disk)?)?,
            Self::CriO => {
                let mut crio = Command::new(program("crio"));
                for (flag, path) in [("--config", "/etc/crio/crio.conf"), ("--config-dir", "/etc/crio/crio.conf.d")] {
                    crio.args(
                        (!disk.is_live()).then(|| [flag.into(), followed(&disk.root, path)]).into_iter().flatten(),
                    );
                }
                // It leaves out each setting that has its default.
                let config = parse(&ask(crio.arg("config"))?)?;
                at(&config, &["crio", "runtime", "cgroup_manager"]).is_none_or(|it| it.as_str() == Some("systemd"))
            }
            Self::Docker => {
                ensure!(disk.is_live(), "Docker can be asked only while it runs");
                ask(Command::new(program("docker")).args(["info", "--format", "{{.CgroupDriver}}"]))?.trim()
                    == "systemd"
            }
        };
        Ok(if uses_systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs })
    }

    fn program(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "crio",
            Self::Docker => "cri-dockerd",
        }
    }

    fn is_installed(self, root: &Path) -> bool {
        let has_config = self == Self::Containerd && CONTAINERD_CONFIGS.iter().any(|it| followed(root, it).exists());
        has_config || find_program(root, self.program()).is_some()
    }
}

/// A program of this machine, even if the caller's PATH lacks its folder.
fn program(name: &str) -> String {
    find_program(Path::new("/"), name).unwrap_or_else(|| name.to_owned())
}

/// The settings that containerd runs with, or would.
fn containerd_config(disk: &DiskState) -> Result<Table> {
    let running = disk.has_systemd.then(running_containerd).flatten();
    let usual = || CONTAINERD_CONFIGS.iter().map(|config| followed(&disk.root, config)).find(|config| config.exists());
    let (path, config) = running.unwrap_or_else(|| (program("containerd").into(), None));
    let config = config.or_else(usual);
    // The defaults of this machine's containerd say nothing about an image's.
    ensure!(config.is_some() || disk.is_live(), "the image has no {}", CONTAINERD_CONFIGS[0]);
    let flags = config.iter().flat_map(|config| ["--config".into(), config.clone()]);
    let dump = parse(&ask(Command::new(path).args(flags).args(["config", "dump"]))?)?;
    if let Some(config) = config.filter(|_| !disk.is_live()) {
        check_readable_here(&parse(&fs::read_to_string(config)?)?)?;
    }
    Ok(dump)
}

/// Fails if this machine's containerd would take an image's config for another, with no error.
fn check_readable_here(config: &Table) -> Result<()> {
    let imports = config.get("imports").and_then(Value::as_array).into_iter().flatten();
    ensure!(
        !imports.filter_map(Value::as_str).any(|path| path.starts_with('/')),
        "the image's config imports files by absolute paths, which would be looked for on this machine"
    );
    let version = |config: &Table| config.get("version").and_then(Value::as_integer);
    let known = parse(&ask(Command::new(program("containerd")).args(["config", "default"]))?)?;
    ensure!(version(config) <= version(&known), "the image's config is for a later containerd than this machine has");
    Ok(())
}

/// The program that `containerd.service` runs, and the config file on its command line.
fn running_containerd() -> Option<(PathBuf, Option<PathBuf>)> {
    let pid =
        ask(Command::new("systemctl").args(["show", "--property=MainPID", "--value", "containerd.service"])).ok()?;
    let process = Path::new("/proc").join(pid.trim().parse::<u32>().ok()?.to_string());
    let line = fs::read_to_string(process.join("cmdline")).ok()?;
    let mut words = line.split(['\0', '=']).skip_while(|word| !["--config", "-config", "-c"].contains(word));
    Some((fs::read_link(process.join("exe")).ok()?, words.nth(1).map(PathBuf::from)))
}

fn serves_kubelets(config: &Table) -> bool {
    let disabled = config.get("disabled_plugins").and_then(Value::as_array).into_iter().flatten();
    !disabled.filter_map(Value::as_str).any(|name| name == "cri" || CRI_PLUGINS.contains(&name))
}

/// Whether the default runtime has `SystemdCgroup`, which containerd takes in any case.
fn containerd_uses_systemd(config: &Table) -> Result<bool> {
    ensure!(serves_kubelets(config), "its config has the CRI plug-in among disabled_plugins, so no kubelet can use it");
    // Early versions of containerd 2 print an older file's section beside the defaults of the new one.
    let mut sections =
        CRI_PLUGINS.iter().filter_map(|plugin| at(config, &["plugins", plugin, "containerd"])?.as_table());
    Ok(sections.any(|section| {
        let name = section.get("default_runtime_name").and_then(Value::as_str).unwrap_or("runc");
        let mut options = at(section, &["runtimes", name, "options"]).and_then(Value::as_table).into_iter().flatten();
        options.any(|(key, value)| key.eq_ignore_ascii_case("SystemdCgroup") && value.as_bool() == Some(true))
    }))
}

fn at<'a>(table: &'a Table, path: &[&str]) -> Option<&'a Value> {
    let (first, rest) = path.split_first()?;
    rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))
}

fn parse(text: &str) -> Result<Table> {
    text.parse().ok().context("it did not print TOML")
}

fn ask(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name} failed: {}", printable(String::from_utf8_lossy(&output.stderr).trim()));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_containerd_2_prints() {
        let dump = "version = 3
            [plugins.'io.containerd.cri.v1.runtime'.containerd]
            default_runtime_name = 'nvidia'
            [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
            SystemdCgroup = RUNC
            [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia.options]
            SystemdCgroup = NVIDIA";
        for (runc, nvidia) in [(true, false), (false, true)] {
            let text = dump.replace("RUNC", &runc.to_string()).replace("NVIDIA", &nvidia.to_string());
            assert_eq!(containerd_uses_systemd(&parse(&text).unwrap()).unwrap(), nvidia);
        }
    }
}
