//! Stages the files from which the kubelet's unit takes the flags that `node-join` was given.

use super::disk::DiskState;
use super::files::{CGROUP_DRIVER, KUBELET_ENV};
use super::kubelet_flags::{CgroupDriver, KubeletArg, KubeletFlags};
use crate::system::files::PUBLIC;
use crate::wire::Kubelet;

/// Stages the flags that were given. Saved ones of a kind that was not given are left alone.
pub fn given(disk: &mut DiskState, flags: &KubeletFlags) {
    flags.cgroup_driver.into_iter().for_each(|driver| cgroup_driver(disk, driver));
    if flags.cloud_provider.is_some() || !flags.kubelet_args.is_empty() {
        arguments(disk, flags);
    }
}

/// Makes these the only arguments that the kubelet's unit gets from us.
pub fn arguments(disk: &mut DiskState, flags: &KubeletFlags) {
    match flags.arguments().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ").as_str() {
        "" => disk.remove(&[KUBELET_ENV]),
        arguments => disk.write(KUBELET_ENV, format!("NODE_JOIN_KUBELET_ARGS=\"{arguments}\"\n"), PUBLIC),
    }
}

/// The arguments that [`arguments`] has saved.
pub fn saved_arguments(disk: &DiskState) -> Vec<KubeletArg> {
    let quoted = disk.text(KUBELET_ENV).and_then(|text| text.split('"').nth(1)).unwrap_or_default();
    quoted.split(' ').filter_map(|argument| argument.parse().ok()).collect()
}

pub fn cgroup_driver(disk: &mut DiskState, driver: CgroupDriver) {
    let mut settings = Kubelet::default();
    settings.config.insert("cgroupDriver".to_owned(), driver.as_str().into());
    disk.write(CGROUP_DRIVER, settings.drop_in(), PUBLIC);
}
