//! Stages the files from which the kubelet's unit takes the flags that `node-join` was given.

use super::disk::DiskState;
use super::files::CGROUP_DRIVER;
use super::kubelet_flags::{CgroupDriver, KubeletFlags};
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
    let path = "/var/lib/node-authorizer/kubelet.env";
    match flags.arguments().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ").as_str() {
        "" => disk.remove(&[path]),
        arguments => disk.write(path, format!("NODE_JOIN_KUBELET_ARGS=\"{arguments}\"\n"), PUBLIC),
    }
}

pub fn cgroup_driver(disk: &mut DiskState, driver: CgroupDriver) {
    let mut settings = Kubelet::default();
    settings.config.insert("cgroupDriver".to_owned(), driver.as_str().into());
    disk.write(CGROUP_DRIVER, settings.drop_in(), PUBLIC);
}
