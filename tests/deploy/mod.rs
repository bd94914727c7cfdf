//! What we ship beside the programs: the chart, the Terraform modules and the units.

mod chart;
mod gitops;
mod linters;
mod setup;
mod terraform;
