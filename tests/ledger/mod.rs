//! Who owns each name, in both stores.

mod admin_clock;
mod file;
mod model;
mod ownership;
mod replacement;
mod socket;

mod cluster {
    mod foreign_nodes;
    mod outages;
    mod records;
    mod replicas;
    mod restore;
    mod stale_nodes;
}
