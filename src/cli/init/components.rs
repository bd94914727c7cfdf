//! The flags and mounts of a control-plane component, from its pods or else from kubeadm's config.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::reader::{field, items};

/// The component on each control-plane node. It is empty if nothing is known of it.
#[derive(Default)]
pub struct Component(Vec<Instance>);

pub struct Instance {
    flags: BTreeMap<String, String>,
    /// The host's path for each path in the pod.
    mounts: BTreeMap<String, String>,
}

/// Why a setting is not known, as the end of a sentence.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unknown {
    #[error("neither the control plane's pods nor kubeadm's config show it")]
    NotShown,
    #[error("it differs between the control-plane nodes")]
    Differs,
}

impl Component {
    /// Pods come first, since they show patches and edits by hand too.
    pub fn of_pods(pods: &[Value], program: &str) -> Option<Self> {
        let all: Vec<Instance> = pods.iter().filter_map(|pod| Instance::of_pod(pod, program)).collect();
        (!all.is_empty()).then_some(Self(all))
    }

    /// What kubeadm would write from this `section` of its config. `files` are the flags that it points at a file in its
    /// folder of certificates.
    pub fn of_kubeadm(config: &Value, section: &str, files: &[(&str, &str)]) -> Self {
        let folder: String = field(config, "/certificatesDir").unwrap_or_else(|| "/etc/kubernetes/pki".to_owned());
        let folder = folder.trim_end_matches('/');
        let mut flags: BTreeMap<String, String> =
            files.iter().map(|(flag, file)| ((*flag).to_owned(), format!("{folder}/{file}"))).collect();
        // v1beta3 has a map, and v1beta4 a list.
        let extra = format!("/{section}/extraArgs");
        flags.extend(field::<BTreeMap<String, String>>(config, &extra).unwrap_or_default());
        flags.extend(items(config, &extra).filter_map(|flag| field(flag, "/name").zip(field(flag, "/value"))));
        let volumes = format!("/{section}/extraVolumes");
        let volumes = items(config, &volumes).filter_map(|it| field(it, "/mountPath").zip(field(it, "/hostPath")));
        Self(vec![Instance { flags, mounts: volumes.chain([(folder.to_owned(), folder.to_owned())]).collect() }])
    }

    /// What `read` gives, if that is the same on every node.
    pub fn agreed<'a, T: PartialEq>(&'a self, read: impl Fn(&'a Instance) -> Option<T>) -> Result<T, Unknown> {
        let mut values = self.0.iter().map(read);
        let first = values.next().ok_or(Unknown::NotShown)?;
        if values.all(|value| value == first) { first.ok_or(Unknown::NotShown) } else { Err(Unknown::Differs) }
    }

    /// A flag's value on each node that has it.
    pub fn values<'a>(&'a self, flag: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter_map(move |instance| instance.flag(flag))
    }
}

impl Instance {
    fn of_pod(pod: &Value, program: &str) -> Option<Self> {
        // A tenant's control plane can run in another namespace.
        field::<String>(pod, "/metadata/namespace").filter(|namespace| namespace == "kube-system")?;
        let container = items(pod, "/spec/containers").find(|it| it.get("name").is_some_and(|name| name == program))?;
        let line = items(container, "/command").chain(items(container, "/args")).filter_map(Value::as_str);
        let mut words = line.flat_map(str::split_whitespace).peekable();
        let mut flags = BTreeMap::new();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let (name, value) = flag
                .split_once('=')
                .unwrap_or_else(|| (flag, words.next_if(|it| !it.starts_with('-')).unwrap_or("true")));
            flags.insert(name.to_owned(), value.to_owned());
        }
        let on_host = |mount: &Value| {
            let volume = items(pod, "/spec/volumes").find(|volume| volume.get("name") == mount.get("name"))?;
            let path: String = field(volume, "/hostPath/path")?;
            let part = field::<String>(mount, "/subPath").map(|part| format!("/{part}"));
            Some((field(mount, "/mountPath")?, path + &part.unwrap_or_default()))
        };
        Some(Self { flags, mounts: items(container, "/volumeMounts").filter_map(on_host).collect() })
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name).map(String::as_str)
    }

    /// Where the host has a file of the pod. The innermost mount counts.
    pub fn on_host(&self, path: &str) -> Option<String> {
        self.mounts.iter().rev().find_map(|(in_pod, on_host)| {
            let rest = Path::new(path).strip_prefix(in_pod).ok()?;
            Some(Path::new(on_host).join(rest).to_str()?.trim_end_matches('/').to_owned())
        })
    }
}
