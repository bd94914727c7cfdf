//! The flags of `node-join`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::{ArgMatches, Args, Command, CommandFactory, FromArgMatches};

use super::files::{BIN_DIR, Layout};
use super::kubelet_flags::KubeletFlags;
use super::trust::Discovery;
use crate::authorizers::PROVERS;
use crate::outbound::retry::Failure;
use crate::text::duration;
use crate::wire::{CredentialKind, HttpsUrl, NodeName};

/// The value of `--authorizer` that leaves the choice to `node-join`.
pub const AUTO: &str = "auto";

const EXIT_STATUS: &str = "Exit status: 0 joined, or already holds valid credentials; 2 wrong usage; 3 denied; \
                           4 gave up retrying; 1 anything else.";

/// Joins this machine to a Kubernetes cluster, by way of a node-authorizer server
#[derive(Debug, clap::Parser)]
#[command(name = "node-join", version, after_help = EXIT_STATUS)]
pub struct Options {
    /// What to do
    #[arg(value_enum, default_value_t)]
    pub action: Action,

    /// The server, such as https://join.example:10443; repeat it to name several
    #[arg(long = "server", value_name = "URL", required = true)]
    pub servers: Vec<HttpsUrl>,

    #[command(flatten)]
    pub discovery: Discovery,

    /// How this machine proves what it is; auto takes what the server offers for this machine's platform
    #[arg(long, value_name = "NAME", default_value = AUTO, value_parser = authorizer_names())]
    pub authorizer: String,

    #[command(flatten)]
    pub prover_flags: ProverFlags,

    /// What to ask for; with --layout kubeadm-join, the default is token
    #[arg(long, value_enum, value_name = "KIND", default_value_t, default_value_if("layout", "kubeadm-join", "token"))]
    pub credential: CredentialKind,

    /// The name to ask for, with alwaysallow only [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = NodeName::in_any_case)]
    pub node_name: Option<NodeName>,

    /// A client certificate, for a server that requires mutual TLS; with x509, the machine's own
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Where the kubelet expects its kubeconfig
    #[arg(long, value_enum, default_value_t)]
    pub layout: Layout,

    /// A prefix for every path that is written
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub root: PathBuf,

    /// Join even though the credentials are valid, for example to get a new CA bundle. With sync: try rejected settings again
    #[arg(long, conflicts_with = "bind_secret")]
    pub force: bool,

    /// A shell command to run after replacing credentials or settings that a kubelet may have loaded
    #[arg(long, value_name = "COMMAND")]
    pub restart_command: Option<String>,

    /// Only set this node's join secret on the server, with its kubelet certificate as the proof
    #[arg(long)]
    pub bind_secret: bool,

    /// How long to keep trying
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::parse)]
    pub timeout: Duration,

    #[command(flatten)]
    pub kubelet: KubeletFlags,

    /// With --layout kubeadm-join: let `finish` run `kubeadm join`. `install` adds this itself
    #[arg(long)]
    pub run_kubeadm: bool,

    /// One more flag for that `kubeadm join`, such as --cri-socket=PATH; can be repeated
    #[arg(long = "kubeadm-arg", value_name = "FLAG", allow_hyphen_values = true)]
    pub kubeadm_args: Vec<String>,

    /// For install: the folder for the program
    #[arg(long, value_name = "DIR", default_value = BIN_DIR)]
    pub bin_dir: String,

    /// For install: do not change how the kubelet is started
    #[arg(long)]
    pub keep_kubelet_unit: bool,

    /// The flags as they were typed, which `install` saves.
    #[arg(skip)]
    pub given: ArgMatches,
}

impl Options {
    /// Reads the process's arguments, or exits with a usage message.
    pub fn from_command_line() -> Self {
        // `uninstall` and `fingerprint` need no server and no CA, so try parsing without them first.
        let matches = Self::command()
            .mut_arg("servers", |servers| servers.required(false))
            .mut_group("Discovery", |discovery| discovery.required(false))
            .try_get_matches()
            .ok()
            .filter(|matches| matches!(matches.get_one("action"), Some(Action::Uninstall | Action::Fingerprint)))
            .unwrap_or_else(|| Self::command().get_matches());
        let options = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        Self { given: matches, ..options }
    }

    /// Refuses flags that do not fit the layout.
    pub fn check_layout(&self) -> Result<(), Failure> {
        let uses_kubeadm = self.layout == Layout::KubeadmJoin;
        if !uses_kubeadm && (self.run_kubeadm || !self.kubeadm_args.is_empty()) {
            return Err(Failure::Usage("--run-kubeadm and --kubeadm-arg are for --layout kubeadm-join".to_owned()));
        }
        for flag in
            self.kubeadm_args.iter().filter_map(|argument| argument.split('=').next().filter(|it| it.starts_with('-')))
        {
            let why = match flag.trim_start_matches('-') {
                "control-plane" | "certificate-key" | "apiserver-advertise-address" | "apiserver-bind-port" => {
                    "node-join sets up workers only; join a control-plane node with kubeadm itself"
                }
                "config" | "node-name" | "token" | "tls-bootstrap-token" => "node-join gives kubeadm that itself",
                name if name.starts_with("discovery-") => "node-join gives kubeadm that itself",
                _ => continue,
            };
            return Err(Failure::Usage(format!("--kubeadm-arg {flag}: {why}")));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Action {
    /// Get credentials, unless the machine has them
    #[default]
    Join,
    /// Fetch the kubelet's settings, as the node, and write them if they differ
    Sync,
    /// Test the connection to each server, and show the source address that it sees
    Check,
    /// Put this program and its systemd units in place, save the flags for them, and start them
    Install,
    /// Stop and remove what install put in place; the node's credentials stay
    Uninstall,
    /// After a join: run kubeadm if that is due, and report a kubelet that does not stay up. With a token, wait for the kubelet's certificate, and replace the token if it lapses first
    Finish,
    /// With approval or tpm: print this machine's fingerprint, which the admin approves
    Fingerprint,
}

/// The flags that the authorizers add. Each prover reads its own from the matches.
#[derive(Debug)]
pub struct ProverFlags(pub ArgMatches);

impl Args for ProverFlags {
    fn augment_args(command: Command) -> Command {
        command.args(PROVERS.iter().flat_map(|(_, prover)| (prover.flags)()))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ProverFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.clone_from(matches);
        Ok(())
    }
}

fn authorizer_names() -> PossibleValuesParser {
    PossibleValuesParser::new([AUTO].into_iter().chain(PROVERS.iter().map(|(name, _)| *name)))
}
