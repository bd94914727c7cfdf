//! The files that `node-join` leaves for the kubelet and for its own next run.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use jiff::{SignedDuration, Timestamp};

use super::check::{Checked, Credential};
use super::kubeadm;
use super::kubelet_flags::KubeletFlags;
use crate::files::{self, PRIVATE, PUBLIC};
use crate::pki;
use crate::pki::random;
use crate::wire::{JoinSecret, Kubelet, NodeName, ProviderId, Secret, kubeconfig};

pub const DROP_INS: &str = "kubelet.conf.d";
pub const STATE: &str = "var/lib/node-authorizer";
const DROP_IN: &str = "50-node-authorizer.conf";
const LEARNT_CAS: &str = "server-ca.crt";
/// Tells our pairs from those that the kubelet writes.
const OWN_SUFFIX: &str = "-join.pem";
const PKI: &str = "var/lib/kubelet/pki";
/// Holds the time at which a token that the kubelet has not used is to be replaced.
const TOKEN_DUE: &str = "token-due";

/// A token is replaced when it expires, but within these bounds, because this machine's clock may be wrong.
const SHORTEST_TOKEN_WAIT: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_TOKEN_WAIT: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    /// /var/lib/kubelet/kubeconfig, or bootstrap-kubeconfig beside it; `plain` is another name for it
    #[default]
    #[value(alias = "plain")]
    Kops,
    /// /etc/kubernetes/kubelet.conf, or bootstrap-kubelet.conf beside it
    Kubeadm,
    /// The same, but with a token; until kubeadm has run, the files for `kubeadm join --config`
    KubeadmJoin,
}

pub struct NodeFiles {
    layout: Layout,
    root: PathBuf,
    state: PathBuf,
    pki: PathBuf,
    kubeconfig: PathBuf,
    bootstrap_kubeconfig: PathBuf,
    /// The PKI folder, as the kubeconfig names it.
    pki_reference: String,
}

impl NodeFiles {
    pub fn new(root: &Path, layout: Layout) -> Self {
        let (folder, kubeconfig, bootstrap, way_to_pki) = match layout {
            Layout::Kops => ("var/lib/kubelet", "kubeconfig", "bootstrap-kubeconfig", "pki".to_owned()),
            Layout::Kubeadm | Layout::KubeadmJoin => {
                ("etc/kubernetes", "kubelet.conf", "bootstrap-kubelet.conf", format!("../../{PKI}"))
            }
        };
        Self {
            layout,
            root: root.to_owned(),
            state: root.join(STATE),
            pki: root.join(PKI),
            kubeconfig: root.join(folder).join(kubeconfig),
            bootstrap_kubeconfig: root.join(folder).join(bootstrap),
            // A relative path holds both where the root is mounted now and once the machine has booted from it.
            pki_reference: if root == Path::new("/") { format!("/{PKI}") } else { way_to_pki },
        }
    }

    pub fn client_pair(&self) -> PathBuf {
        self.pki.join("kubelet-client-current.pem")
    }

    pub(super) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub(super) fn bootstrap_kubeconfig(&self) -> &Path {
        &self.bootstrap_kubeconfig
    }

    /// Whether a kubelet may be running on credentials from an earlier run.
    pub(super) fn has_kubeconfig(&self) -> bool {
        self.kubeconfig.exists() || self.bootstrap_kubeconfig.exists()
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// The folder of `node-join`'s own files.
    pub(super) fn state(&self) -> &Path {
        &self.state
    }

    /// Whether the latest token should be replaced by now. `None` means that no token is waiting for the kubelet.
    pub(super) fn is_token_due(&self, now: Timestamp) -> Option<bool> {
        let due = fs::read_to_string(self.state.join(TOKEN_DUE)).ok()?.trim().parse().unwrap_or(now);
        Some(due <= now || due.duration_since(now) > LONGEST_TOKEN_WAIT)
    }

    pub(super) fn forget_token(&self) -> Result<()> {
        files::remove(&self.state.join(TOKEN_DUE)).map(drop)
    }

    /// The serving pair, unless there is none or the kubelet has taken over its rotation.
    pub(super) fn own_serving_pair(&self) -> Option<PathBuf> {
        let link = self.pki.join("kubelet-server-current.pem");
        fs::read_link(&link).ok()?.to_str()?.ends_with(OWN_SUFFIX).then_some(link)
    }

    /// Whether a server has ever told this node its name, and so knows its secret.
    pub(super) fn is_introduced(&self) -> bool {
        self.state.join("node.env").exists()
    }

    /// Whether a server has ever given this node credentials. An adopted node has only bound its secret.
    pub(super) fn has_joined(&self) -> bool {
        self.state.join("ca.crt").exists()
    }

    pub(super) fn introduce(&self, name: &NodeName, provider_id: &ProviderId) -> Result<()> {
        files::write(&self.state.join("node.env"), &format!("NODE_NAME={name}\nPROVIDER_ID={provider_id}\n"), PUBLIC)
    }

    /// The file with the settings from the server.
    pub(super) fn drop_in(&self) -> PathBuf {
        self.state.join(DROP_INS).join(DROP_IN)
    }

    pub(super) fn is_configured(&self, kubelet: &Kubelet) -> bool {
        fs::read_to_string(self.drop_in()).is_ok_and(|text| text == kubelet.drop_in())
    }

    /// With no settings there is still a file, since a kubelet does not start if its `--config-dir` is missing.
    pub(super) fn configure(&self, kubelet: &Kubelet) -> Result<()> {
        files::write(&self.drop_in(), &kubelet.drop_in(), PRIVATE)
    }

    /// A kubelet ignores its bootstrap kubeconfig while it has a certificate that has not expired.
    pub(super) fn retire_certificate(&self) -> Result<()> {
        for path in [&self.kubeconfig, &self.client_pair()].into_iter().filter(|path| path.symlink_metadata().is_ok()) {
            fs::rename(path, path.with_added_extension("old"))
                .with_context(|| format!("cannot move {}", path.display()))?;
        }
        Ok(())
    }

    pub(super) fn discard_join_secret(&self) -> Result<()> {
        files::write(&self.state.join("join-secret"), "", PRIVATE)
    }

    /// Marks a restart that is still owed, so that one which fails is tried again by the next run.
    pub(super) fn restart_marker(&self) -> PathBuf {
        self.state.join("restart-owed")
    }

    /// Keeps two runs from picking two secrets. `None` means that another run holds the lock.
    pub(super) fn try_lock(&self) -> Result<Option<File>> {
        let open = || -> std::io::Result<File> {
            self.state.parent().map(fs::create_dir_all).transpose()?;
            DirBuilder::new().recursive(true).mode(0o700).create(&self.state)?;
            File::open(&self.state)
        };
        let folder = open().with_context(|| format!("cannot make {}", self.state.display()))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(folder)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {}", self.state.display())),
        }
    }

    /// The saved join secret, or a new one once it is safely on disk.
    pub(super) fn join_secret(&self) -> Result<JoinSecret> {
        let path = self.state.join("join-secret");
        let mut text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if text.trim().is_empty() {
            text = hex::encode(random::<32>()?) + "\n";
            files::write(&path, &text, PRIVATE)?;
        }
        text.trim().parse().map_err(|error| anyhow!("{}: {error}; restore the file, or remove it", path.display()))
    }

    /// Finds out before asking, since each certificate that cannot be saved still counts against this machine.
    pub(super) fn check_writable(&self) -> Result<()> {
        for folder in [self.pki.as_path()].into_iter().chain(self.kubeconfig.parent()) {
            let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)?.write_all(b"probe"));
            probe.with_context(|| format!("cannot write in {}", folder.display()))?;
        }
        Ok(())
    }

    /// CAs for the server, beyond those that were given. They lapse if `origin`, which stands for those, changes.
    pub(super) fn learnt_cas(&self, origin: &str) -> Vec<pki::Certificate> {
        let text = fs::read_to_string(self.state.join(LEARNT_CAS)).unwrap_or_default();
        text.strip_prefix(&format!("Learnt from {origin}\n"))
            .and_then(|bundle| pki::certificates(bundle).ok())
            .unwrap_or_default()
    }

    /// Where the cluster's CA is also the server's, follows it through a rotation that this node's image predates.
    /// Where it is not, the cluster's CA gets no say in who the server is.
    pub(super) fn learn_cas(&self, reply: &Checked, trusted: &[pki::Certificate], origin: &str) -> Result<()> {
        if pki::certificates(&reply.ca_bundle)?.iter().any(|ca| trusted.contains(ca)) {
            files::write(&self.state.join(LEARNT_CAS), &format!("Learnt from {origin}\n{}", reply.ca_bundle), PUBLIC)?;
        }
        Ok(())
    }

    /// What makes the credentials count as valid comes last, so a run that is cut short is simply repeated.
    pub(super) fn install(&self, reply: &Checked, flags: &KubeletFlags) -> Result<()> {
        self.introduce(&reply.node_name, &reply.provider_id)?;
        super::sync::apply_on_join(self, &reply.kubelet)?;
        files::write(&self.state.join("ca.crt"), &reply.ca_bundle, PUBLIC)?;
        match &reply.credential {
            Credential::Token(token) => {
                let text = kubeconfig::with_token(&reply.api_server, &reply.ca_bundle, token)?;
                if self.awaits_kubeadm() {
                    // kubeadm refuses a machine that has a bootstrap kubeconfig, and writes that itself.
                    kubeadm::write(&self.state, reply, &text, flags)?;
                } else {
                    files::write(&self.bootstrap_kubeconfig, &text, PRIVATE)?;
                }
                let now = Timestamp::now();
                let wait = reply.expires_at.duration_since(now).clamp(SHORTEST_TOKEN_WAIT, LONGEST_TOKEN_WAIT);
                files::write(&self.state.join(TOKEN_DUE), &format!("{:.0}\n", now.checked_add(wait)?), PUBLIC)
            }
            Credential::Certificates { client, serving } => {
                let path = format!("{}/kubelet-client-current.pem", self.pki_reference);
                let text = kubeconfig::with_certificate(&reply.api_server, &reply.ca_bundle, &path)?;
                files::write(&self.kubeconfig, &text, PRIVATE)?;
                self.install_serving(serving.as_ref())?;
                self.store("kubelet-client", client)
            }
        }
    }

    /// `kubeadm join` writes this file, and `kubeadm reset` removes it.
    pub(super) fn kubeadm_flags(&self) -> PathBuf {
        self.pki.with_file_name("kubeadm-flags.env")
    }

    pub(super) fn awaits_kubeadm(&self) -> bool {
        self.layout == Layout::KubeadmJoin && !self.kubeadm_flags().exists()
    }

    fn install_serving(&self, pair: Option<&Secret>) -> Result<()> {
        // Where a kubelet without serverTLSBootstrap looks, before it signs one for itself.
        let [key, certificate] = ["kubelet.key", "kubelet.crt"].map(|name| self.pki.join(name));
        if let Some(pair) = pair {
            self.store("kubelet-server", pair)?;
            files::link(&key, "kubelet-server-current.pem")?;
            files::link(&certificate, "kubelet-server-current.pem")?;
        } else if let Some(stale) = self.own_serving_pair() {
            // The rule no longer gives one. Left here, it would make every run ask again.
            for link in [key, certificate, stale].iter().filter(|path| path.is_symlink()) {
                fs::remove_file(link).with_context(|| format!("cannot remove {}", link.display()))?;
            }
        }
        Ok(())
    }

    /// Stores a pair as the kubelet does. It can rotate only if `-current.pem` is a symbolic link.
    fn store(&self, prefix: &str, pair: &Secret) -> Result<()> {
        let name = format!("{prefix}-{}{OWN_SUFFIX}", Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
        files::write(&self.pki.join(&name), pair.expose(), PRIVATE)?;
        files::link(&self.pki.join(format!("{prefix}-current.pem")), &name)?;
        let is_earlier = |other: &str| other != name && other.starts_with(prefix) && other.ends_with(OWN_SUFFIX);
        for entry in
            fs::read_dir(&self.pki)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_earlier))
        {
            // An old key that stays does less harm than a run that fails here.
            let _ = fs::remove_file(entry.path());
        }
        Ok(())
    }
}
