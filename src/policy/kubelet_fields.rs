//! The top-level fields of a KubeletConfiguration, as of Kubernetes 1.34, and their types.
//!
//! A kubelet exits on a value of the wrong type, so that is an error here. It ignores a field that it does not know,
//! and a later kubelet may know more than this list, so that is only a warning.

use anyhow::Result;
use serde_json::{Map, Value};

use crate::settings::{SettingProblem, ensure_at};
use crate::text::{quoted, suggest};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Boolean,
    Integer,
    Number,
    Text,
    Duration,
    Texts,
    MapOfTexts,
    MapOfBooleans,
    Map,
    List,
}

const FIELDS: [(Kind, &str); 10] = [
    (
        Kind::Boolean,
        "cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler
         enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler enableSystemLogQuery
         failCgroupV1 failSwapOn kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains
         mergeDefaultEvictionSettings protectKernelDefaults registerNode rotateCertificates runOnce seccompDefault
         serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    ),
    (
        Kind::Integer,
        "containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS evictionMaxPodGracePeriod healthzPort
         imageGCHighThresholdPercent imageGCLowThresholdPercent iptablesDropBit iptablesMasqueradeBit kubeAPIBurst
         kubeAPIQPS maxOpenFiles maxParallelImagePulls maxPods nodeLeaseDurationSeconds nodeStatusMaxImages oomScoreAdj
         podPidsLimit podsPerCore port readOnlyPort registryBurst registryPullQPS",
    ),
    (Kind::Number, "memoryThrottlingFactor"),
    (
        Kind::Text,
        "address cgroupDriver cgroupRoot clusterDomain configMapAndSecretChangeDetectionStrategy containerLogMaxSize
         containerRuntimeEndpoint contentType cpuManagerPolicy hairpinMode healthzBindAddress
         imagePullCredentialsVerificationPolicy imageServiceEndpoint kubeReservedCgroup kubeletCgroups
         memoryManagerPolicy podCIDR podLogsDir providerID reservedSystemCPUs resolvConf showHiddenMetricsForVersion
         staticPodPath staticPodURL systemCgroups systemReservedCgroup tlsCertFile tlsMinVersion tlsPrivateKeyFile
         topologyManagerPolicy topologyManagerScope volumePluginDir",
    ),
    (
        Kind::Duration,
        "containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod evictionPressureTransitionPeriod
         fileCheckFrequency httpCheckFrequency imageMaximumGCAge imageMinimumGCAge nodeStatusReportFrequency
         nodeStatusUpdateFrequency runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods
         streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod",
    ),
    (
        Kind::Texts,
        "allowedUnsafeSysctls clusterDNS enforceNodeAllocatable preloadedImagesVerificationAllowlist tlsCipherSuites",
    ),
    (
        Kind::MapOfTexts,
        "cpuManagerPolicyOptions evictionHard evictionMinimumReclaim evictionSoft evictionSoftGracePeriod kubeReserved
         qosReserved systemReserved topologyManagerPolicyOptions",
    ),
    (Kind::MapOfBooleans, "featureGates"),
    (
        Kind::Map,
        "authentication authorization crashLoopBackOff logging memorySwap staticPodURLHeader tracing userNamespaces",
    ),
    (Kind::List, "reservedMemory shutdownGracePeriodByPodPriority"),
];

/// Checks the type of each known field. As elsewhere in our config, a single string is accepted for a list of strings.
pub fn check(config: &mut Map<String, Value>) -> Result<()> {
    for (name, value) in config {
        let Some(kind) = kind_of(name) else { continue };
        if kind == Kind::Texts && value.is_string() {
            *value = Value::Array(vec![value.take()]);
        }
        ensure_at!(kind.fits(value), name, "a kubelet would not start with {value}; it takes {}", kind.description());
    }
    Ok(())
}

/// A warning for each field that a kubelet would ignore.
pub fn unknown(config: &Map<String, Value>) -> impl Iterator<Item = SettingProblem> {
    config.keys().filter(|name| kind_of(name).is_none()).map(|name| {
        let known = FIELDS.iter().flat_map(|(_, names)| names.split_whitespace());
        let message = format!("a kubelet of 1.34 has no field {}{}", quoted(name), suggest(name, known));
        SettingProblem::new("kubelet.config", message)
    })
}

fn kind_of(name: &str) -> Option<Kind> {
    FIELDS.iter().find(|(_, names)| names.split_whitespace().any(|known| known == name)).map(|(kind, _)| *kind)
}

impl Kind {
    fn fits(self, value: &Value) -> bool {
        let entries = |test: fn(&Value) -> bool| value.as_object().is_some_and(|map| map.values().all(test));
        match self {
            Self::Boolean => value.is_boolean(),
            Self::Integer => value.is_i64(),
            Self::Number => value.is_number(),
            Self::Text => value.is_string(),
            Self::Duration => value.as_str().is_some_and(is_go_duration),
            Self::Texts => value.as_array().is_some_and(|items| items.iter().all(Value::is_string)),
            Self::MapOfTexts => entries(Value::is_string),
            Self::MapOfBooleans => entries(Value::is_boolean),
            Self::Map => value.is_object(),
            Self::List => value.is_array(),
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Boolean => "true or false, with no quotes",
            Self::Integer => "a whole number, with no quotes",
            Self::Number => "a number, with no quotes",
            Self::Text => "text; put quotes around it",
            Self::Duration => "a duration such as 30s or 1h30m",
            Self::Texts => "a list of texts",
            Self::MapOfTexts => "a map of texts; put quotes around numbers",
            Self::MapOfBooleans => "a map of true or false",
            Self::Map => "a map",
            Self::List => "a list",
        }
    }
}

/// Whether Go would parse the text as a duration. Go's syntax is narrower than that of our own duration parser.
fn is_go_duration(text: &str) -> bool {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let mut units = unsigned.split(is_number).filter(|unit| !unit.is_empty());
    let is_well_formed = unsigned.starts_with(is_number) && !unsigned.ends_with(is_number);
    unsigned == "0" || (is_well_formed && units.all(|unit| ["ns", "us", "µs", "ms", "s", "m", "h"].contains(&unit)))
}
