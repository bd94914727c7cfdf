//! The background work, all against a real control plane.

mod cluster {
    mod brake;
    mod clocks;
    mod kubelet_requests;
    mod labels;
    mod renewals;
    mod signing;
    mod watches;
}
