//! What a run finds on the disk. It is read once. Steps then stage their edits on it, and commit them together.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};

use super::certificate::{InstalledCertificate, ServingFiles};
use super::files::*;
use super::journal::{Change, Edit};
use super::owner::{DiskOwner, IdentityChange};
use crate::system::files::{self, PRIVATE};
use crate::text::report;

/// A token is replaced after this long at the latest, because this machine's clock may be wrong.
pub const LONGEST_TOKEN_WAIT: SignedDuration = SignedDuration::from_mins(15);

#[derive(Default)]
pub struct DiskState {
    pub root: PathBuf,
    pub layout: Layout,
    /// The text of each file that a decision depends on, with the staged edits.
    pub texts: BTreeMap<String, String>,
    pub staged: Vec<(String, Edit)>,
    pub owner: DiskOwner,
    /// It may have expired.
    pub certificate: Option<InstalledCertificate>,
    pub serving: ServingFiles,
    pub pki_names: Vec<String>,
    pub has_systemd: bool,
    /// Whether an install has come to its last edits, which enable the units.
    pub has_enabled_units: bool,
    /// Whether another run has the lock. What looks interrupted may then still be in progress.
    pub is_in_use: bool,
    /// The executor asks the machine for this before a run that may join.
    pub identity: IdentityChange,
    /// The executor asks the kubelet for this if settings are on trial.
    pub is_kubelet_healthy: bool,
}

impl DiskState {
    /// Takes the lock if it is free, completes any change that was cut short, and reads the disk. The lock keeps two
    /// runs from picking different secrets.
    pub fn open(root: &Path, layout: Layout) -> Result<(Self, File)> {
        let state = followed(root, STATE);
        let lock = (state.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&state))
            .and_then(|()| File::open(&state))
            .with_context(|| format!("cannot make {}", state.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok((Self { is_in_use: true, ..Self::read(root, layout) }, lock)),
            outcome => outcome.with_context(|| format!("cannot lock {}", state.display()))?,
        }
        // A write that was killed leaves a temporary file, which may hold a key.
        [state, followed(root, PKI)].iter().for_each(|folder| files::remove_unfinished(folder));
        Change::resume(root, JOURNAL)?;
        // A node whose units cannot be written must still get credentials.
        Change::resume(root, INSTALL_JOURNAL).unwrap_or_else(|why| report(format_args!("node-join: warning: {why:#}")));
        Ok((Self::read(root, layout), lock))
    }

    pub fn read(root: &Path, layout: Layout) -> Self {
        let paths = [
            &[SETTINGS, LAST_GOOD_SETTINGS, REJECTED_SETTINGS, CGROUP_DRIVER, KUBELET_DROP_IN, KUBELET_CONFIG][..],
            &[
                CLUSTER_CA,
                LEARNT_CAS,
                JOIN_SECRET,
                NODE_ENV,
                KUBELET_ENV,
                OWNER,
                TOKEN_DUE,
                RESTART_OWED,
                RELOAD_OWED,
                KUBEADM_FLAGS,
            ],
            &[
                KUBEADM_CA,
                KUBEADM_DISCOVERY,
                Layout::Kops.kubeconfig(),
                Layout::Kubeadm.kubeconfig(),
                layout.bootstrap_kubeconfig(),
            ],
        ];
        let read =
            |path: &str| Some((path.into(), String::from_utf8_lossy(&fs::read(followed(root, path)).ok()?).into()));
        let pki = fs::read_dir(followed(root, PKI)).into_iter().flatten();
        let mut disk = Self { root: root.to_owned(), layout, serving: ServingFiles::read(root), ..Self::default() };
        disk.texts = paths.concat().into_iter().filter_map(read).collect();
        disk.pki_names = pki.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        disk.owner = DiskOwner::parse(disk.text(OWNER), disk.variable("PROVIDER_ID="), disk.has(JOIN_SECRET));
        disk.certificate = disk.read_certificate();
        disk.has_systemd = has_systemd(root);
        disk.has_enabled_units = [JOIN_LINK, TIMER_LINK].iter().any(|link| under(root, link).is_symlink());
        disk
    }

    /// The certificate that the kubelet has now, or that waits for `kubeadm join`.
    pub fn read_certificate(&self) -> Option<InstalledCertificate> {
        let waiting = self.text(KUBEADM_DISCOVERY).filter(|_| self.awaits_kubeadm() && !self.has(TOKEN_DUE));
        InstalledCertificate::read(&self.root, self.layout, self.text(self.layout.kubeconfig()).or(waiting)?)
    }

    /// Whether we know where its kubelet has its CAs: if it joined through a server, or kubeadm set it up.
    pub fn follows_cas(&self) -> bool {
        self.has_joined() || self.has(KUBEADM_FLAGS)
    }

    /// The kubeconfig that has the node's certificate. kubeadm refuses a machine that already has the kubelet's.
    pub fn kubeconfig_path(&self) -> &'static str {
        let is_for_kubeadm = self.awaits_kubeadm() && !self.has(self.layout.kubeconfig());
        if is_for_kubeadm { KUBEADM_DISCOVERY } else { self.layout.kubeconfig() }
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        self.texts.get(path).map(String::as_str)
    }

    pub fn has(&self, path: &str) -> bool {
        self.texts.contains_key(path)
    }

    /// A value in `node.env`. A server that has told the node its name knows its secret.
    pub fn variable(&self, prefix: &str) -> Option<&str> {
        self.text(NODE_ENV)?.lines().find_map(|line| line.strip_prefix(prefix)).map(|it| it.trim_matches(['"', '\'']))
    }

    /// Whether these are this machine's own files, and not those of an image under `--root`.
    pub fn is_live(&self) -> bool {
        self.root == Path::new("/")
    }

    /// Whether a server has ever given this node credentials. An adopted node has only bound its secret.
    pub fn has_joined(&self) -> bool {
        self.owner.has_joined || self.has(CLUSTER_CA)
    }

    pub fn awaits_kubeadm(&self) -> bool {
        self.layout == Layout::KubeadmJoin && !self.has(KUBEADM_FLAGS)
    }

    /// Whether `kubeadm join` has ended before the kubelet had taken its certificate. It removes its bootstrap file then.
    pub fn has_kubeadm_given_up(&self) -> bool {
        let lacks = [TOKEN_DUE, self.layout.kubeconfig(), self.layout.bootstrap_kubeconfig()];
        self.has(KUBEADM_FLAGS) && self.has(KUBEADM_DISCOVERY) && !lacks.iter().any(|path| self.has(path))
    }

    /// A certificate that is not valid yet counts, because the clock is behind and asking again would not help.
    pub fn valid_certificate(&self, now: Timestamp) -> Option<&InstalledCertificate> {
        self.certificate.as_ref().filter(|certificate| now < certificate.expires_at)
    }

    pub fn is_token_due(&self, now: Timestamp) -> bool {
        let due = self.text(TOKEN_DUE).map(|text| text.trim().parse().unwrap_or(now));
        due.is_some_and(|due| due <= now || due.duration_since(now) > LONGEST_TOKEN_WAIT)
    }

    /// Stages an edit, in place of any earlier one to that file.
    pub fn stage(&mut self, path: &str, edit: Edit) {
        match &edit {
            Edit::Write(text, _) => self.texts.insert(path.to_owned(), text.clone()),
            _ => self.texts.remove(path),
        };
        self.staged.retain(|(earlier, _)| earlier != path);
        if !edit.is_done(&under(&self.root, path)) {
            self.staged.push((path.to_owned(), edit));
        }
    }

    pub fn write(&mut self, path: &str, text: impl Into<String>, mode: u32) {
        self.stage(path, Edit::Write(text.into(), mode));
    }

    pub fn remove(&mut self, paths: &[&str]) {
        paths.iter().for_each(|path| self.stage(path, Edit::Remove));
    }

    /// Makes the staged edits as one change. With `needs_restart`, the note that a restart is owed is part of it.
    pub fn commit(&mut self, journal: &str, summary: &str, needs_restart: bool) -> Result<()> {
        if self.staged.is_empty() {
            return Ok(());
        }
        if needs_restart {
            self.write(RESTART_OWED, "", PRIVATE);
        }
        Change { summary: summary.to_owned(), edits: std::mem::take(&mut self.staged) }.commit(&self.root, journal)
    }
}

/// Whether systemd is running here. It is not for an image that is being built, under `--root` or in a container.
pub fn has_systemd(root: &Path) -> bool {
    root == Path::new("/") && Path::new("/run/systemd/system").is_dir()
}
