//! The files that `node-join` leaves for the kubelet and for its own next run.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use jiff::{SignedDuration, Timestamp};

use crate::pki::{self, random};
use crate::system::files::{self, PRIVATE, PUBLIC};
use crate::wire::{JoinSecret, Kubelet, NodeName, ProviderId};

pub const BIN_DIR: &str = "/usr/local/bin";
pub const DROP_INS: &str = "kubelet.conf.d";
pub const STATE: &str = "var/lib/node-authorizer";
const DROP_IN: &str = "50-node-authorizer.conf";
const LEARNT_CAS: &str = "server-ca.crt";
/// Ends the names of our certificate files, to tell them from those that the kubelet writes.
pub(super) const OWN_SUFFIX: &str = "-join.pem";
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
    /// As kubeadm, but gets a token, and writes the files for `kubeadm join --config`
    KubeadmJoin,
}

pub struct NodeFiles {
    layout: Layout,
    root: PathBuf,
    state: PathBuf,
    pub(super) pki: PathBuf,
    kubeconfig: PathBuf,
    bootstrap_kubeconfig: PathBuf,
    /// The PKI folder, as the kubeconfig names it.
    pub(super) pki_reference: String,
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
            // Under `--root`, use a relative path. It works both now and once the machine has booted from that root.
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

    /// Notes when to replace a token that expires at this time, if the kubelet has not used it by then.
    pub(super) fn note_token(&self, expires_at: Timestamp) -> Result<()> {
        let now = Timestamp::now();
        let wait = expires_at.duration_since(now).clamp(SHORTEST_TOKEN_WAIT, LONGEST_TOKEN_WAIT);
        files::write(&self.state.join(TOKEN_DUE), &format!("{:.0}\n", now.checked_add(wait)?), PUBLIC)
    }

    pub(super) fn forget_token(&self) -> Result<()> {
        files::remove(&self.state.join(TOKEN_DUE)).map(drop)
    }

    /// The serving pair, unless there is none or the kubelet has taken over its rotation.
    pub(super) fn own_serving_pair(&self) -> Option<PathBuf> {
        let link = self.serving_pair();
        fs::read_link(&link).ok()?.to_str()?.ends_with(OWN_SUFFIX).then_some(link)
    }

    /// The name and provider ID that a server has told this node. A server that has done so knows its secret.
    pub(super) fn saved_name(&self) -> Option<(NodeName, ProviderId)> {
        let text = fs::read_to_string(self.state.join("node.env")).ok()?;
        let value =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)).map(|it| it.trim_matches(['"', '\'']));
        Some((value("NODE_NAME=")?.parse().ok()?, value("PROVIDER_ID=")?.parse().ok()?))
    }

    pub(super) fn cluster_ca(&self) -> PathBuf {
        self.state.join("ca.crt")
    }

    pub(super) fn serving_pair(&self) -> PathBuf {
        self.pki.join("kubelet-server-current.pem")
    }

    /// Where a kubelet without serverTLSBootstrap looks for its key and certificate, before it signs one for itself.
    pub(super) fn serving_links(&self) -> [PathBuf; 2] {
        ["kubelet.key", "kubelet.crt"].map(|name| self.pki.join(name))
    }

    /// Those of the serving links that we made. An admin may have put others in their place.
    pub(super) fn own_serving_links(&self) -> Vec<PathBuf> {
        let is_own =
            |link: &PathBuf| fs::read_link(link).is_ok_and(|target| target == Path::new("kubelet-server-current.pem"));
        self.serving_links().into_iter().filter(is_own).collect()
    }

    /// Removes everything that makes this a particular node: its keys, tokens, name and join secret.
    pub(super) fn discard_identity(&self) -> Result<()> {
        let keys = fs::read_dir(&self.pki).into_iter().flatten().flatten().map(|entry| entry.path());
        let keys =
            keys.filter(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("kubelet")));
        let mut paths = vec![
            self.kubeconfig.clone(),
            self.kubeconfig.with_added_extension("old"),
            self.bootstrap_kubeconfig.clone(),
        ];
        paths.extend(keys);
        // Without this file, `kubeadm join` is run again.
        paths.extend((self.layout == Layout::KubeadmJoin).then(|| self.kubeadm_flags()));
        paths
            .extend(["join-secret", "kubeadm-discovery.conf", TOKEN_DUE, "node.env"].map(|name| self.state.join(name)));
        paths.iter().try_for_each(|path| files::remove(path).map(drop))
    }

    /// Removes the temporary files of a run that was killed, which may hold a key. The caller must have the lock.
    pub(super) fn remove_unfinished(&self) {
        [&self.state, &self.pki, &self.state.join(DROP_INS)]
            .into_iter()
            .for_each(|folder| files::remove_unfinished(folder));
        self.kubeconfig.parent().into_iter().for_each(files::remove_unfinished);
    }

    /// Whether a server has ever given this node credentials. An adopted node has only bound its secret.
    pub(super) fn has_joined(&self) -> bool {
        self.cluster_ca().exists()
    }

    pub(super) fn save_name(&self, name: &NodeName, provider_id: &ProviderId) -> Result<()> {
        files::write(&self.state.join("node.env"), &format!("NODE_NAME={name}\nPROVIDER_ID={provider_id}\n"), PUBLIC)
    }

    /// The file with the settings from the server.
    pub(super) fn drop_in(&self) -> PathBuf {
        self.state.join(DROP_INS).join(DROP_IN)
    }

    pub(super) fn is_configured(&self, kubelet: &Kubelet) -> bool {
        fs::read_to_string(self.drop_in()).is_ok_and(|text| text == kubelet.drop_in())
    }

    /// Writes the drop-in, even if it has no settings, since a kubelet does not start if its `--config-dir` is missing.
    pub(super) fn configure(&self, kubelet: &Kubelet) -> Result<()> {
        files::write(&self.drop_in(), &kubelet.drop_in(), PRIVATE)
    }

    /// Moves the kubeconfig and the certificate aside. A kubelet ignores its bootstrap kubeconfig while it has a
    /// certificate that has not expired.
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

    /// Marks a restart that is still needed, so that one which fails is tried again by the next run.
    pub(super) fn restart_marker(&self) -> PathBuf {
        self.state.join("restart-owed")
    }

    /// Locks the state folder, so that two runs cannot pick different secrets. `None` means that another run holds it.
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
        self.secret_in("join-secret")
    }

    /// The secret for a join under a new name. With `is_back`, it is the one that the machine had before its present one.
    pub(super) fn next_join_secret(&self, is_back: bool) -> Result<JoinSecret> {
        self.secret_in(if is_back { "join-secret.earlier" } else { "join-secret.next" })
    }

    /// After a join under a new name: removes the old name's credentials, and keeps its secret as the earlier one.
    pub(super) fn take_new_identity(&self, secret: &JoinSecret) -> Result<()> {
        let earlier = self.join_secret()?;
        // Until the new secret is in its place, this file lets a run that is cut short be repeated.
        files::write(&self.state.join("join-secret.next"), secret.expose(), PRIVATE)?;
        self.discard_identity()?;
        files::write(&self.state.join("join-secret.earlier"), earlier.expose(), PRIVATE)?;
        Ok(fs::rename(self.state.join("join-secret.next"), self.state.join("join-secret"))?)
    }

    fn secret_in(&self, name: &str) -> Result<JoinSecret> {
        let path = self.state.join(name);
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

    /// Checks that the credentials can be saved. Call this before asking for them, since each certificate that cannot
    /// be saved still counts against this machine.
    pub(super) fn check_writable(&self) -> Result<()> {
        for folder in [self.pki.as_path()].into_iter().chain(self.kubeconfig.parent()) {
            let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)?.write_all(b"probe"));
            probe.with_context(|| format!("cannot write in {}", folder.display()))?;
        }
        Ok(())
    }

    /// Returns the CAs that [`Self::learn_cas`] saved. `origin` is a hash of the CAs that the flags name. If that has
    /// changed since, none are returned.
    pub(super) fn learnt_cas(&self, origin: &str) -> Vec<pki::Certificate> {
        let text = fs::read_to_string(self.state.join(LEARNT_CAS)).unwrap_or_default();
        text.strip_prefix(&format!("Learnt from {origin}\n"))
            .and_then(|bundle| pki::certificates(bundle).ok())
            .unwrap_or_default()
    }

    /// If the cluster's CA is also the server's, saves the cluster's bundle, so that the node follows a later rotation.
    /// Otherwise the cluster's CA is never trusted to vouch for the server.
    pub(super) fn learn_cas(&self, bundle: &str, trusted: &[pki::Certificate], origin: &str) -> Result<()> {
        if pki::certificates(bundle)?.iter().any(|ca| trusted.contains(ca)) {
            files::write(&self.state.join(LEARNT_CAS), &format!("Learnt from {origin}\n{bundle}"), PUBLIC)?;
        }
        Ok(())
    }

    /// `kubeadm join` writes this file, and `kubeadm reset` removes it.
    pub(super) fn kubeadm_flags(&self) -> PathBuf {
        self.pki.with_file_name("kubeadm-flags.env")
    }

    pub(super) fn awaits_kubeadm(&self) -> bool {
        self.layout == Layout::KubeadmJoin && !self.kubeadm_flags().exists()
    }
}

/// Where an absolute path of the machine is, under `--root`.
pub(super) fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}
