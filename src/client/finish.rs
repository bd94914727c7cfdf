//! `node-join finish`: waits after a join by token until the kubelet has its certificate.
//!
//! A token lasts minutes. If the controller manager is slower than that, the kubelet is left with a token that no
//! longer works, and nothing else would replace it before the hourly timer.

use std::process::Child;
use std::time::Duration;

use anyhow::{Context, anyhow};
use jiff::Timestamp;

use super::files::NodeFiles;
use super::join::join;
use super::options::Options;
use super::{installed_credentials, kubeadm};
use crate::outbound::retry::Failure;
use crate::text::report;

const PAUSE: Duration = Duration::from_secs(1);

enum Kubeadm {
    /// kubeadm has not been started yet. It will be if the machine needs it.
    Wanted,
    Running(Child),
    Done,
}

pub fn run(options: &Options) -> Result<String, Failure> {
    options.check_layout()?;
    let files = NodeFiles::new(&options.root, options.layout);
    let mut kubeadm = if options.run_kubeadm { Kubeadm::Wanted } else { Kubeadm::Done };
    loop {
        if let Kubeadm::Running(child) = &mut kubeadm
            && let Some(status) = child.try_wait().context("cannot wait for kubeadm")?
        {
            if !status.success() {
                return Err(anyhow!("`kubeadm join` ended with {status}; its output has the cause").into());
            }
            kubeadm = Kubeadm::Done;
        }
        let now = Timestamp::now();
        match (installed_credentials::inspect(&files, now), files.is_token_due(now), &kubeadm) {
            // kubeadm has a few more steps once the kubelet has its certificate.
            (Some(_), _, Kubeadm::Running(_)) => {}
            (Some(held), ..) => {
                files.forget_token()?;
                return Ok(format!("the kubelet of {} has its certificate", held.node));
            }
            // The join failed or was denied. The unit that ran it is responsible for trying again.
            (None, None, _) => return Ok("no token is waiting for the kubelet".to_owned()),
            (None, Some(true), _) => {
                report("node-join: the kubelet has no certificate yet, so its token is being replaced");
                report(format_args!("node-join: {}", join(options)?));
            }
            (None, Some(false), Kubeadm::Wanted) if files.awaits_kubeadm() => {
                kubeadm = Kubeadm::Running(kubeadm::start(&files, &options.kubeadm_args)?);
            }
            (None, Some(false), _) => {}
        }
        std::thread::sleep(PAUSE);
    }
}
