//! The background work, all against a real control plane.

mod cluster {
    mod adoption;
    mod brake;
    mod clocks;
    mod kubelet_requests;
    mod labels;
    mod observing;
    mod renewals;
    mod signing;
    mod watches;
}
