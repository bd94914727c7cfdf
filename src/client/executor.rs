//! Gathers what a plan needs, and carries out its steps.

use std::time::Duration;

use anyhow::{Context, anyhow};
use jiff::Timestamp;

use super::disk::DiskState;
use super::files::{JOURNAL, LAST_GOOD_SETTINGS, LEARNT_CAS, OWNER, REJECTED_SETTINGS, TOKEN_DUE};
use super::kubeadm::Kubeadm;
use super::options::{Action, Options};
use super::plan::{Step, plan};
use super::provers::Provers;
use super::transport::Servers;
use super::{join, kubeadm, kubelet, kubelet_failure, save_credentials, save_flags, setup, sync};
use crate::outbound::retry::{self, AttemptError, Deadline, Failure};
use crate::system::files::PUBLIC;
use crate::text::report;

/// The time allowed for calls on a node that could already start its kubelet. No server may hold up its boot.
const OPTIONAL_CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs the plan, and again each second while it says to wait. Returns a summary of what was done.
pub fn run(options: &Options) -> Result<String, Failure> {
    let mut kubeadm: Option<Kubeadm> = None;
    loop {
        let is_kubeadm_running = kubeadm.as_mut().map_or(Ok(false), Kubeadm::is_running).map_err(|error| {
            kubelet_failure::tell_server(
                options,
                &DiskState::read(&options.root, options.layout),
                &format!("{error:#}"),
            )
        })?;
        let (summary, is_waiting) = run_once(options, &mut kubeadm)?;
        // kubeadm has a few more steps once the kubelet has its certificate.
        if !is_waiting && !is_kubeadm_running {
            return Ok(summary);
        } else if is_waiting && !summary.is_empty() {
            report(format_args!("node-join: {summary}"));
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn run_once(options: &Options, kubeadm: &mut Option<Kubeadm>) -> Result<(String, bool), Failure> {
    let deadline = Deadline::after(options.timeout);
    // Wrong flags are refused before anything is written.
    options.check_layout()?;
    if options.action == Action::Install {
        setup::check_flags(options)?;
    }
    let mut provers = if options.action == Action::Join { Provers::new(options)? } else { Provers::default() };
    let needs_lock = matches!(options.action, Action::Join | Action::Sync);
    let (mut disk, lock) = retry::until(&deadline, || match DiskState::open(&options.root, options.layout)? {
        (disk, _) if disk.is_in_use && needs_lock => Err(AttemptError::retry("another node-join is running")),
        opened => Ok(opened),
    })?;
    let now = Timestamp::now();
    let needs_join = (disk.is_token_due(now) || disk.has_kubeadm_given_up()) && disk.valid_certificate(now).is_none();
    if options.action == Action::Finish && needs_join && !disk.is_in_use {
        report(format_args!(
            "node-join: the kubelet has no certificate yet, so its {} is being replaced",
            options.credential
        ));
        provers = Provers::new(options)?;
    }
    if !options.bind_secret {
        disk.identity = disk.owner.compare(&provers, &deadline);
    }
    disk.is_kubelet_healthy = disk.has(LAST_GOOD_SETTINGS) && kubelet::is_healthy(&disk);

    let steps = plan(&disk, options, now);
    let mut executor = Executor { options, disk, provers, deadline, kubeadm, notes: Vec::new() };
    // The watch writes nothing. It must not keep `sync` from bringing the settings that would mend the kubelet.
    let (watches, others): (Vec<_>, Vec<_>) = steps.iter().partition(|step| **step == Step::WatchKubelet);
    others.into_iter().try_for_each(|step| executor.execute(step))?;
    drop(lock);
    watches.into_iter().try_for_each(|step| executor.execute(step))?;
    Ok((executor.notes.join("; "), steps.contains(&Step::Wait)))
}

struct Executor<'a> {
    options: &'a Options,
    disk: DiskState,
    provers: Provers,
    deadline: Deadline,
    /// The one that this process has started, if any.
    kubeadm: &'a mut Option<Kubeadm>,
    /// The parts of the summary.
    notes: Vec<String>,
}

impl Executor<'_> {
    /// Commits whatever the step stages.
    fn execute(&mut self, step: &Step) -> Result<(), Failure> {
        let Self { options, disk, provers, deadline, kubeadm, notes } = self;
        let certificate = disk.certificate.clone().context("there is no kubelet certificate");
        let has_kubelet = disk.has(disk.layout.kubeconfig()) || disk.has(disk.layout.bootstrap_kubeconfig());
        let mut needs_restart = has_kubelet && options.restart_command.is_some();
        match step {
            Step::Refuse(why) => return Err(Failure::Usage(why.clone())),
            Step::Fail(why) => return Err(anyhow!(*why).into()),
            Step::Report(text) => notes.push(text.clone()),
            Step::Install { keeps_kubelet_unit } => notes.push(setup::install(options, disk, *keeps_kubelet_unit)?),
            Step::StartUnits => setup::start_units(options, disk)?,
            Step::TryStartUnits => notes.extend(setup::start_units(options, disk).err().map(|why| format!("{why:#}"))),
            Step::TryRestart => notes.extend(kubelet::restart(options, disk).err().map(|why| format!("{why:#}"))),
            Step::RollBackTrial => sync::roll_back(disk, "the trial of the kubelet's new settings was cut short")?,
            Step::JudgeTrial => _ = sync::judge_trial(options, disk)?,
            Step::Sync => notes.push(sync::run(options, disk, &certificate?)?),
            Step::RunKubeadm if kubeadm.is_none() => {
                let started = Kubeadm::start(disk, &options.kubeadm_args);
                **kubeadm =
                    Some(started.map_err(|error| kubelet_failure::tell_server(options, disk, &format!("{error:#}")))?);
            }
            Step::WatchKubelet => kubelet_failure::watch(options, disk)?,
            Step::RunKubeadm | Step::Wait => {}
            Step::DiscardIdentity => save_credentials::discard_identity(disk),
            Step::SaveKubeletFlags => {
                save_flags::given(disk, &options.kubelet);
                kubeadm::save_config(disk)?;
            }
            Step::ForgetToken | Step::ForgetRejection => {
                disk.remove(&[if *step == Step::ForgetToken { TOKEN_DUE } else { REJECTED_SETTINGS }]);
                needs_restart = false;
            }
            Step::KeepCertificate => {
                *deadline = Deadline::after(deadline.limit(OPTIONAL_CALL_TIMEOUT));
                let (certificate, earlier) = (certificate?, disk.owner.clone());
                let servers = Servers::new(options, disk.text(LEARNT_CAS))?;
                disk.owner.fill_in(provers, deadline);
                disk.owner.check_cluster(options, &servers, &certificate, deadline)?;
                if disk.owner != earlier {
                    disk.write(OWNER, disk.owner.to_json()?, PUBLIC);
                }
                let (node, expiry) = (certificate.node, certificate.expires_at);
                notes.push(format!("{node} already holds a certificate that is valid until {expiry}"));
                needs_restart = false;
            }
            Step::RestoreFiles => {
                certificate.and_then(|it| save_credentials::restore(disk, &it.node, &it.cluster_cas))?;
                let paths: Vec<_> = disk.staged.iter().map(|(path, _)| path.as_str()).collect();
                notes.extend((!paths.is_empty()).then(|| format!("restored {}", paths.join(", "))));
            }
            Step::BindSecret | Step::TryBindSecret => {
                notes.push(match join::bind(options, disk, &certificate?, deadline) {
                    Err(why) if *step == Step::TryBindSecret => format!("its join secret is not bound: {why}"),
                    outcome => outcome?,
                });
                // An adopted node's kubelet does not read our files.
                needs_restart &= disk.has_joined();
            }
            Step::Join | Step::TryRenew | Step::TryRename => {
                match (join::join(options, provers, disk, *step != Step::TryRenew, deadline), step) {
                    (Ok(summary), _) => {
                        disk.commit(JOURNAL, &summary, needs_restart)?;
                        kubelet::restart(options, disk)?;
                        *notes = vec![summary];
                    }
                    (Err(why), Step::TryRenew) => notes.push(format!("it is due for renewal, which failed: {why}")),
                    (Err(why), Step::TryRename) => notes.push(format!("it could not join under its new name: {why}")),
                    (Err(failure), _) => return Err(failure),
                }
                // A join that failed may have staged some of its edits.
                disk.staged.clear();
            }
        }
        Ok(disk.commit(JOURNAL, "updated the node's files", needs_restart)?)
    }
}
