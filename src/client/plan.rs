//! Decides what a run does. It does no I/O and reads no clock.

use jiff::Timestamp;

use super::disk::DiskState;
use super::files::*;
use super::kubelet_flags::KubeletFlags;
use super::options::{Action, Options};
use super::owner::IdentityChange;
use crate::pki;
use crate::wire::CredentialKind;

const CANNOT_BIND: &str = "--bind-secret needs the node's current kubelet certificate, and there is no valid one";
const CANNOT_SYNC: &str = "sync needs the node's kubelet certificate, and there is no valid one; join first";
const NO_TOKEN: &str = "no token is waiting for the kubelet";

/// If a step whose name starts with `Try` fails, that goes in the summary. Any other failure ends the run.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Ends the run as wrong usage.
    Refuse(String),
    Fail(&'static str),
    /// Adds to the summary.
    Report(String),
    Install {
        keeps_kubelet_unit: bool,
    },
    StartUnits,
    TryStartUnits,
    /// Restarts the kubelet, if that is owed by then.
    TryRestart,
    /// Watches the kubelet, and then keeps or rejects the settings that are on trial.
    JudgeTrial,
    RollBackTrial,
    ForgetRejection,
    Sync,
    DiscardIdentity,
    SaveKubeletFlags,
    /// Checks that the certificate is this cluster's. The kubelet can then start, so later steps get little time.
    KeepCertificate,
    BindSecret,
    TryBindSecret,
    RestoreFiles,
    /// Like the next two, this restarts the kubelet once it has saved the credentials.
    Join,
    /// Leaves the settings to `sync`, which can try them safely.
    TryRenew,
    TryRename,
    RunKubeadm,
    /// Fails, and tells the server why, unless the kubelet stays up.
    WatchKubelet,
    ForgetToken,
    /// Plans again in a second. A token lasts minutes, and one that lapses would otherwise wait for the hourly timer.
    Wait,
}

/// Every action mends what an interrupted run left, so it does not matter which comes next.
pub fn plan(disk: &DiskState, options: &Options, now: Timestamp) -> Vec<Step> {
    let mut steps = if disk.is_in_use { Vec::new() } else { mend(disk, options) };
    let should_run = disk.has_systemd && disk.has_joined() && !disk.awaits_kubeadm();
    let watch = should_run.then_some(Step::WatchKubelet);
    match (options.action, disk.valid_certificate(now)) {
        (Action::Join, Some(_)) if options.bind_secret => steps.extend([Step::BindSecret, Step::TryRestart]),
        (Action::Join, None) if options.bind_secret => steps.push(Step::Fail(CANNOT_BIND)),
        (Action::Join, _) => steps.extend(get_credentials(disk, options, now)),
        (Action::Sync, Some(_)) if options.force => steps.extend([Step::ForgetRejection, Step::Sync]),
        (Action::Sync, Some(_)) => steps.push(Step::Sync),
        (Action::Sync, None) => steps.push(Step::Fail(CANNOT_SYNC)),
        (Action::Install, _) => match keeps_kubelet_unit(disk, options) {
            Ok(keeps_kubelet_unit) => {
                steps.insert(0, Step::Install { keeps_kubelet_unit });
                steps.extend(disk.has_systemd.then_some(Step::StartUnits));
            }
            Err(why) => return vec![Step::Refuse(why)],
        },
        (Action::Finish, _) if disk.is_in_use => steps.push(Step::Wait),
        (Action::Finish, Some(_)) if options.run_kubeadm && disk.awaits_kubeadm() && disk.has(KUBEADM_DISCOVERY) => {
            steps.extend([Step::RunKubeadm, Step::Wait]);
        }
        (Action::Finish, Some(certificate)) => {
            let due = if disk.awaits_kubeadm() { ", and `kubeadm join` has yet to run" } else { "" };
            let summary = format!("the kubelet of {} has its certificate{due}", certificate.node);
            steps.extend([Some(Step::ForgetToken), watch, Some(Step::Report(summary))].into_iter().flatten());
        }
        (Action::Finish, None) if disk.has_kubeadm_given_up() => steps.extend(get_credentials(disk, options, now)),
        // The join failed or was denied. The unit that ran it is responsible for trying again.
        (Action::Finish, None) if !disk.has(TOKEN_DUE) => steps.push(Step::Report(NO_TOKEN.to_owned())),
        (Action::Finish, None) => {
            if disk.is_token_due(now) {
                steps.extend(get_credentials(disk, options, now));
            } else if options.run_kubeadm && disk.awaits_kubeadm() {
                steps.push(Step::RunKubeadm);
            } else {
                steps.extend(watch);
            }
            steps.push(Step::Wait);
        }
        (Action::Check | Action::Uninstall | Action::Fingerprint, _) => return Vec::new(),
    }
    steps
}

/// Ends a trial that nobody is watching, and makes the calls to systemd that are owed. None of this needs a server.
fn mend(disk: &DiskState, options: &Options) -> Vec<Step> {
    let is_on_trial = disk.has(LAST_GOOD_SETTINGS);
    let owes_restart = disk.has(RESTART_OWED);
    // At boot the kubelet waits for the join, which therefore cannot wait for the kubelet.
    let can_judge =
        matches!(options.action, Action::Sync | Action::Finish) && (options.restart_command.is_some() || !owes_restart);
    // A kubelet that is healthy on the new settings keeps them, until a run that can judge them.
    let rolls_back = is_on_trial && !can_judge && (owes_restart || !disk.is_kubelet_healthy);
    // An install tells systemd in any case, once it has written its files.
    let owes_reload = disk.has(RELOAD_OWED) && disk.has_systemd && options.action != Action::Install;

    let mut steps = Vec::from_iter(rolls_back.then_some(Step::RollBackTrial));
    steps.extend(owes_reload.then_some(Step::TryStartUnits));
    if is_on_trial && can_judge {
        steps.push(Step::JudgeTrial);
    } else if (rolls_back || owes_restart) && options.restart_command.is_some() {
        steps.push(Step::TryRestart);
    }
    steps
}

fn get_credentials(disk: &DiskState, options: &Options, now: Timestamp) -> Vec<Step> {
    let is_clone = disk.identity == IdentityChange::Clone;
    // A kubelet that is running has the other machine's key in memory.
    let mut steps = if is_clone { vec![Step::DiscardIdentity, Step::TryRestart] } else { Vec::new() };
    // A run with no flags for the kubelet leaves the saved ones alone, so that a `node-join --force` typed by hand does
    // not reconfigure it. So does a run that completes an install, since its own flags may be from before that.
    let saves_flags = options.kubelet != KubeletFlags::default() && !disk.has(RELOAD_OWED);
    steps.extend(saves_flags.then_some(Step::SaveKubeletFlags));
    let Some(certificate) = disk.valid_certificate(now).filter(|_| !options.force && !is_clone) else {
        steps.push(Step::Join);
        return steps;
    };

    steps.push(Step::KeepCertificate);
    // Only the server can give these two in full.
    let needs_server = disk.variable("NODE_NAME=") != Some(&certificate.node) || !disk.has(SETTINGS);
    steps.extend(needs_server.then_some(Step::TryBindSecret));
    let lacks_ca = pki::certificates(disk.text(CLUSTER_CA).unwrap_or_default()).is_err();
    let restores = disk.has_joined() && (needs_server || lacks_ca || disk.serving.lacks_link);
    steps.extend(restores.then_some(Step::RestoreFiles));
    steps.extend((saves_flags || restores).then_some(Step::TryRestart));

    let is_due = certificate.renew_at < now || disk.serving.renew_at.is_some_and(|due| due < now);
    if matches!(disk.identity, IdentityChange::Rename { .. }) {
        // A machine that may only have been renamed keeps its credentials until it has new ones.
        steps.push(Step::TryRename);
    } else if is_due && options.credential == CredentialKind::Certificate {
        // A token would expire unread, since the kubelet still runs on its certificate.
        steps.push(Step::TryRenew);
    }
    steps
}

/// Whether `install` leaves the kubelet's unit alone, because something else manages it. An error says why the flags do
/// not fit the kubelet that is there.
fn keeps_kubelet_unit(disk: &DiskState, options: &Options) -> Result<bool, String> {
    // Another layout would restart a working kubelet with flags for files that it does not have.
    let signs = [
        (KUBEADM_FLAGS, Layout::KubeadmJoin, "kubeadm-join"),
        (Layout::Kubeadm.kubeconfig(), Layout::Kubeadm, "kubeadm"),
        (Layout::Kops.kubeconfig(), Layout::Kops, "plain"),
    ];
    if let Some((_, layout, name)) = signs.into_iter().find(|(file, ..)| disk.has(file))
        && layout != options.layout
    {
        return Err(format!("this machine's kubelet is set up already; give --layout {name}"));
    }
    let runs_without_us =
        options.layout != Layout::KubeadmJoin && disk.has(options.layout.kubeconfig()) && !disk.has(KUBELET_DROP_IN);
    // A repeated install keeps the choice of one that was complete.
    let keeps = options.keep_kubelet_unit || (runs_without_us && disk.has_enabled_units);
    if runs_without_us && !keeps && !disk.has_joined() {
        Err("something else set up this machine's kubelet; add --keep-kubelet-unit to leave its flags alone".to_owned())
    } else if keeps && !options.kubelet.arguments().is_empty() {
        Err("the kubelet's unit is kept as it is, so --cloud-provider and --kubelet-arg would have no effect"
            .to_owned())
    } else {
        Ok(keeps)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use jiff::SignedDuration;

    use super::*;
    use crate::client::certificate::InstalledCertificate;

    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

    /// Something that is true of a disk.
    type Fact = fn(&mut DiskState);

    fn minutes_from_now(minutes: i64) -> Timestamp {
        NOW + SignedDuration::from_mins(minutes)
    }

    fn put(disk: &mut DiskState, path: &str, text: impl ToString) {
        disk.texts.insert(path.to_owned(), text.to_string());
    }

    const ADOPTED: Fact = |disk| {
        disk.certificate = Some(InstalledCertificate {
            node: "a".to_owned(),
            pair: String::new().into(),
            renew_at: minutes_from_now(60),
            expires_at: minutes_from_now(120),
            kubeconfig: serde_json::Value::Null,
            api_server: String::new(),
            cluster_cas: Vec::new(),
        });
        put(disk, Layout::Kops.kubeconfig(), "");
    };
    const JOINED: Fact = |disk| {
        ADOPTED(disk);
        put(disk, NODE_ENV, "NODE_NAME=a");
        put(disk, SETTINGS, "new");
        put(disk, CLUSTER_CA, rcgen::generate_simple_self_signed([]).unwrap().cert.pem());
    };
    const DUE: Fact = |disk| disk.certificate.as_mut().unwrap().renew_at = minutes_from_now(-1);
    const SERVING_DUE: Fact = |disk| disk.serving.renew_at = Some(minutes_from_now(-1));
    const EXPIRED: Fact = |disk| disk.certificate.as_mut().unwrap().expires_at = NOW;
    const CLONE: Fact = |disk| disk.identity = IdentityChange::Clone;
    const RENAMED: Fact = |disk| disk.identity = IdentityChange::Rename { is_back: false };
    const DAMAGED_CA: Fact = |disk| put(disk, CLUSTER_CA, "");
    const NO_LINK: Fact = |disk| disk.serving.lacks_link = true;
    const OTHER_NAME: Fact = |disk| put(disk, NODE_ENV, "NODE_NAME=b");
    const ON_TRIAL: Fact = |disk| put(disk, LAST_GOOD_SETTINGS, "old");
    const HEALTHY: Fact = |disk| disk.is_kubelet_healthy = true;
    const OWES_RESTART: Fact = |disk| put(disk, RESTART_OWED, "");
    const OWES_RELOAD: Fact = |disk| put(disk, RELOAD_OWED, "");
    const IN_USE: Fact = |disk| disk.is_in_use = true;
    const SYSTEMD: Fact = |disk| disk.has_systemd = true;
    const ENABLED: Fact = |disk| disk.has_enabled_units = true;
    const DROP_IN: Fact = |disk| put(disk, KUBELET_DROP_IN, "");
    const TOKEN: Fact = |disk| put(disk, TOKEN_DUE, minutes_from_now(5));
    const LAPSED_TOKEN: Fact = |disk| put(disk, TOKEN_DUE, NOW);
    const CLOCK_SET_BACK: Fact = |disk| put(disk, TOKEN_DUE, minutes_from_now(16));
    const FOR_KUBEADM: Fact = |disk| put(disk, KUBEADM_DISCOVERY, "");
    const KUBEADM_HAS_RUN: Fact = |disk| put(disk, KUBEADM_FLAGS, "");

    /// Each row is a disk, the arguments, and the steps. `-r` stands for a restart command, as the units give one.
    fn check(rows: &[(&[Fact], &str, &str)]) {
        for (row, (facts, arguments, expected)) in rows.iter().enumerate() {
            let words = arguments.split_whitespace().map(|it| if it == "-r" { "--restart-command=true" } else { it });
            let options =
                Options::parse_from(["node-join", "--server=https://a", "--ca-file=a"].into_iter().chain(words));
            let mut disk = DiskState { layout: options.layout, ..DiskState::default() };
            facts.iter().for_each(|fact| fact(&mut disk));
            let name = |step: &Step| match step {
                Step::Install { keeps_kubelet_unit: true } => "InstallAndKeepUnit".to_owned(),
                _ => format!("{step:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
            };
            let steps: Vec<_> = plan(&disk, &options, NOW).iter().map(name).collect();
            assert_eq!(steps.join(" "), *expected, "row {row}: {arguments}");
        }
    }

    #[test]
    fn a_join_asks_only_for_what_the_node_lacks() {
        check(&[
            (&[], "", "Join"),
            (&[], "--cloud-provider external", "SaveKubeletFlags Join"),
            (&[JOINED], "", "KeepCertificate"),
            (&[JOINED], "--force", "Join"),
            (&[JOINED], "--cgroup-driver systemd", "SaveKubeletFlags KeepCertificate TryRestart"),
            (&[JOINED, EXPIRED], "", "Join"),
            (&[JOINED, DUE], "", "KeepCertificate TryRenew"),
            (&[JOINED, SERVING_DUE], "", "KeepCertificate TryRenew"),
            (&[JOINED, DUE], "--credential token", "KeepCertificate"),
            (&[JOINED, CLONE], "", "DiscardIdentity TryRestart Join"),
            (&[JOINED, RENAMED, DUE], "", "KeepCertificate TryRename"),
            (&[JOINED, RENAMED, EXPIRED], "", "Join"),
            (&[JOINED, DAMAGED_CA], "", "KeepCertificate RestoreFiles TryRestart"),
            (&[JOINED, NO_LINK], "", "KeepCertificate RestoreFiles TryRestart"),
            (&[JOINED, OTHER_NAME], "", "KeepCertificate TryBindSecret RestoreFiles TryRestart"),
            (&[ADOPTED], "", "KeepCertificate TryBindSecret"),
            (&[ADOPTED], "--bind-secret", "BindSecret TryRestart"),
            (&[JOINED, EXPIRED], "--bind-secret", "Fail"),
            (&[JOINED], "sync", "Sync"),
            (&[JOINED], "sync --force", "ForgetRejection Sync"),
            (&[JOINED, EXPIRED], "sync", "Fail"),
        ]);
    }

    #[test]
    fn every_action_mends_an_interrupted_run_before_it_calls_a_server() {
        check(&[
            (&[JOINED, ON_TRIAL], "-r", "RollBackTrial TryRestart KeepCertificate"),
            (&[JOINED, ON_TRIAL], "", "RollBackTrial KeepCertificate"),
            (&[JOINED, ON_TRIAL, EXPIRED], "-r", "RollBackTrial TryRestart Join"),
            (&[JOINED, ON_TRIAL, HEALTHY], "-r", "KeepCertificate"),
            // The kubelet that answers has not read the new settings.
            (&[JOINED, ON_TRIAL, HEALTHY, OWES_RESTART], "-r", "RollBackTrial TryRestart KeepCertificate"),
            (&[JOINED, ON_TRIAL, HEALTHY, OWES_RESTART], "sync", "RollBackTrial Sync"),
            (&[JOINED, ON_TRIAL, OWES_RESTART], "sync -r", "JudgeTrial Sync"),
            (&[JOINED, ON_TRIAL, EXPIRED], "sync -r", "JudgeTrial Fail"),
            (&[JOINED, ON_TRIAL], "finish -r", "JudgeTrial ForgetToken Report"),
            (&[JOINED, ON_TRIAL, EXPIRED, TOKEN], "finish -r", "JudgeTrial Wait"),
            (&[JOINED, ON_TRIAL, SYSTEMD], "install", "Install RollBackTrial StartUnits"),
            (&[JOINED, OWES_RESTART], "-r", "TryRestart KeepCertificate"),
            (&[JOINED, OWES_RESTART], "sync -r", "TryRestart Sync"),
            (&[TOKEN, OWES_RESTART], "finish -r", "TryRestart Wait"),
            (&[JOINED, OWES_RELOAD, SYSTEMD], "--kubelet-arg v=2", "TryStartUnits KeepCertificate"),
            (&[JOINED, OWES_RELOAD, SYSTEMD], "sync", "TryStartUnits Sync"),
            (&[JOINED, OWES_RELOAD, SYSTEMD], "install", "Install StartUnits"),
            (&[JOINED, OWES_RELOAD], "", "KeepCertificate"),
            // The run that has the lock is watching that trial.
            (&[JOINED, ON_TRIAL, IN_USE], "install", "Install"),
            (&[JOINED, ON_TRIAL, IN_USE], "finish -r", "Wait"),
        ]);
    }

    #[test]
    fn install_takes_over_only_a_kubelet_that_is_ours() {
        check(&[
            (&[], "install", "Install"),
            (&[SYSTEMD], "install", "Install StartUnits"),
            (&[JOINED], "install", "Install"),
            (&[JOINED, ENABLED], "install", "InstallAndKeepUnit"),
            (&[JOINED, ENABLED, DROP_IN], "install", "Install"),
            (&[JOINED, ENABLED], "install --kubelet-arg v=2", "Refuse"),
            (&[JOINED, ON_TRIAL], "install --layout kubeadm", "Refuse"),
            (&[ADOPTED], "install", "Refuse"),
            (&[ADOPTED], "install --keep-kubelet-unit", "InstallAndKeepUnit"),
            (&[ADOPTED, KUBEADM_HAS_RUN], "install --layout kubeadm-join", "Install"),
        ]);
    }

    #[test]
    fn finish_waits_only_while_a_token_or_kubeadm_does() {
        let with_kubeadm = "finish --layout kubeadm-join --run-kubeadm";
        check(&[
            (&[], "finish", "Report"),
            (&[TOKEN], "finish", "Wait"),
            (&[LAPSED_TOKEN], "finish", "Join Wait"),
            (&[CLOCK_SET_BACK], "finish", "Join Wait"),
            (&[JOINED, LAPSED_TOKEN], "finish", "ForgetToken Report"),
            (&[JOINED, SYSTEMD], "finish", "ForgetToken WatchKubelet Report"),
            (&[JOINED, EXPIRED, TOKEN, SYSTEMD], "finish", "WatchKubelet Wait"),
            (&[ADOPTED, SYSTEMD], "finish", "ForgetToken Report"),
            (&[JOINED, SYSTEMD], "finish --layout kubeadm-join", "ForgetToken Report"),
            (&[TOKEN], with_kubeadm, "RunKubeadm Wait"),
            (&[LAPSED_TOKEN], with_kubeadm, "Join Wait"),
            (&[TOKEN, KUBEADM_HAS_RUN], with_kubeadm, "Wait"),
            (&[TOKEN], "finish --layout kubeadm-join", "Wait"),
            (&[FOR_KUBEADM, KUBEADM_HAS_RUN], with_kubeadm, "Join"),
            (&[JOINED, FOR_KUBEADM], with_kubeadm, "RunKubeadm Wait"),
            (&[JOINED, FOR_KUBEADM, KUBEADM_HAS_RUN], with_kubeadm, "ForgetToken Report"),
        ]);
    }
}
