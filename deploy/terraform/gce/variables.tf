variable "cluster_name" {
  description = "The cluster's name, as in the server's cluster.name."
  type        = string

  validation {
    condition     = can(regex("^[A-Za-z0-9._-]+$", var.cluster_name))
    error_message = "cluster_name may have only letters, digits, dots, dashes and underscores."
  }
}

variable "server_name" {
  description = "The DNS name that nodes call. If it is an IP address, no balancer or DNS name is made, and nodes call that address directly."
  type        = string

  validation {
    condition = can(cidrhost("${var.server_name}/32", 0)) || (
      length(var.server_name) <= 253 && can(regex("^(?i)([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\\.)+[a-z]([a-z0-9-]{0,61}[a-z0-9])?$", var.server_name))
    )
    error_message = "server_name must be an IP address or a DNS name of two or more labels, with no scheme, port or final dot."
  }

  # A private zone answers for its own name and for every name under it.
  validation {
    condition = !var.create_dns_record || var.dns_zone != null || !anytrue([
      can(regex("^[^.]+\\.[^.]+$", var.server_name)) && !can(regex("(?i)\\.(internal|example|test)$", var.server_name)),
      can(regex("(?i)(^|\\.)(google\\.internal|googleapis\\.com)$", var.server_name)),
    ])
    error_message = "server_name is a whole domain, or a name that belongs to the cloud, and a private zone for it would hide other names from every machine in the network. Use a name such as node-authorizer.prod.example.com."
  }
}

variable "project" {
  description = "The ID of the project that holds the cluster's VMs."
  type        = string

  validation {
    condition     = can(regex("^([a-z0-9.-]+:)?[a-z][a-z0-9-]*[a-z0-9]$", var.project))
    error_message = "project must be a project's ID, not its number or display name."
  }
}

# The control plane

variable "control_plane_instances" {
  description = "Each control-plane VM, as ZONE/NAME."
  type        = list(string)

  validation {
    condition = length(var.control_plane_instances) > 0 && alltrue([
      for instance in var.control_plane_instances : can(regex("^[a-z]+-[a-z0-9]+-[a-z]+/[a-z]([a-z0-9-]{0,61}[a-z0-9])?$", instance))
    ])
    error_message = "control_plane_instances must list one or more VMs as ZONE/NAME, such as europe-west1-b/control-plane-1."
  }

  validation {
    condition     = length(distinct([for instance in var.control_plane_instances : replace(instance, "/-[a-z]+\\/.*$/", "")])) <= 1
    error_message = "The control-plane VMs must be in one region, because an internal balancer is regional."
  }
}

variable "control_plane_details" {
  description = "Facts about each control-plane VM, by ZONE/NAME. If they are given, the VMs are not looked up, which keeps their metadata out of the state."
  type        = map(object({ address = string, subnetwork = string, service_account = string, public_ip = optional(bool, false) }))
  default     = null

  validation {
    condition     = var.control_plane_details == null ? true : toset(keys(var.control_plane_details)) == toset(var.control_plane_instances)
    error_message = "control_plane_details must have one entry for each of control_plane_instances. Remove it, and the next plan prints a new one."
  }

  validation {
    condition = var.control_plane_details == null ? true : alltrue([
      for vm in var.control_plane_details :
      can(cidrnetmask("${vm.address}/32")) && can(regex("^projects/[^/]+/regions/[^/]+/subnetworks/[^/]+$", vm.subnetwork)) && can(regex("@", vm.service_account))
    ])
    error_message = "Each VM needs an IPv4 address, a subnetwork as projects/PROJECT/regions/REGION/subnetworks/NAME, and its service account's email."
  }
}

variable "control_plane_instance_groups" {
  description = "The URLs of existing instance groups that hold the control plane. The balancer then follows those groups, and not the listed VMs."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for group in var.control_plane_instance_groups : can(regex("projects/[^/]+/(zones|regions)/[^/]+/instanceGroups/[^/]+$", group))])
    error_message = "Each group must be a URL that ends in projects/PROJECT/zones/ZONE/instanceGroups/NAME, or the same with regions/REGION."
  }
}

variable "network" {
  description = "The cluster's network, as a name or projects/PROJECT/global/networks/NAME. The default is that of each control-plane VM's first interface."
  type        = string
  default     = null

  validation {
    condition     = var.network == null || can(regex("^(projects/[^/]+/global/networks/)?[a-z]([a-z0-9-]{0,61}[a-z0-9])?$", var.network))
    error_message = "network must be a name, or projects/PROJECT/global/networks/NAME."
  }
}

variable "api_server_port" {
  description = "The API server's port on the control-plane machines, which is opened to the nodes."
  type        = number
  default     = 6443
  nullable    = false

  validation {
    condition     = can(regex("^[1-9][0-9]*$", var.api_server_port)) && var.api_server_port <= 65535 && !contains([2379, 2380, 10443], var.api_server_port)
    error_message = "api_server_port must be a port from 1 to 65535, and not etcd's (2379, 2380) or node-authorizer's (10443)."
  }
}

variable "extra_control_plane_ports" {
  description = "More TCP or UDP port ranges that nodes may reach on the control plane."
  type        = list(object({ protocol = string, from = number, to = number }))
  default     = []
  nullable    = false

  validation {
    condition = alltrue([
      for range in var.extra_control_plane_ports :
      contains(["tcp", "udp"], range.protocol) && 1 <= range.from && range.from <= range.to && range.to <= 65535
    ])
    error_message = "Each range needs the protocol tcp or udp, and ports with 1 <= from <= to <= 65535."
  }

  validation {
    condition     = alltrue([for range in var.extra_control_plane_ports : range.protocol != "tcp" || range.to < 2379 || range.from > 2380])
    error_message = "No range may include etcd's ports, TCP 2379 and 2380."
  }
}

# The server

variable "create_dns_record" {
  description = "Whether to make server_name point at the balancer. Turn it off if you keep the name elsewhere."
  type        = bool
  default     = true
  nullable    = false
}

variable "dns_zone" {
  description = "The name of an existing Cloud DNS zone in the network's project. By default a private zone is made for server_name alone."
  type        = string
  default     = null
}

# The nodes

variable "service_account" {
  description = "The email of the nodes' service account."
  type        = string

  validation {
    condition     = can(regex("^[^@ ]+@[^@ ]+\\.gserviceaccount\\.com$", var.service_account))
    error_message = "service_account must be a service account's email."
  }

  validation {
    condition     = !endswith(var.service_account, "-compute@developer.gserviceaccount.com")
    error_message = "service_account is the default compute account, which most VMs share, so the rule and the firewall would admit them too. Give the nodes their own."
  }

  validation {
    condition = !var.create_service_account || (
      can(regex("^[a-z][a-z0-9-]{4,28}[a-z0-9]@", var.service_account)) &&
      endswith(var.service_account, "@${join(".", reverse(split(":", var.project)))}.iam.gserviceaccount.com")
    )
    error_message = "To be made here, service_account must be ID@PROJECT.iam.gserviceaccount.com, with an ID of 6 to 30 lower-case letters, digits and dashes."
  }
}

variable "create_service_account" {
  description = "Whether to make the account, with no roles. If false, it must exist already."
  type        = bool
  default     = true
  nullable    = false
}

variable "worker_service_accounts" {
  description = "The emails of the service accounts of existing workers. The firewall lets all traffic pass between VMs that have them and the nodes."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = length(var.worker_service_accounts) <= 10 && alltrue([for email in var.worker_service_accounts : can(regex("^[^@ ]+@[^@ ]+\\.gserviceaccount\\.com$", email))])
    error_message = "worker_service_accounts may list the emails of up to 10 service accounts."
  }
}

variable "pod_cidrs" {
  description = "The pods' IPv4 ranges, if the CNI sends their traffic without a tunnel. The firewall then treats them as nodes, except for joins."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for cidr in var.pod_cidrs : can(cidrnetmask(cidr)) && try(tonumber(split("/", cidr)[1]) >= 8, false)])
    error_message = "Each of pod_cidrs must be an IPv4 range no wider than /8, since it may reach every port of every node."
  }
}

# The pool

variable "user_data" {
  description = "The nodes' cloud-config. If it is null there is no pool, and something else launches the machines."
  type        = string
  default     = null

  validation {
    condition     = var.user_data == null ? true : trimspace(var.user_data) != ""
    error_message = "user_data is empty, so no node could join. For no pool, set it to null."
  }

  validation {
    condition     = !can(regex("PRIVATE KEY-----", var.user_data))
    error_message = "user_data holds a private key, which would be copied to the state and to every node. Nodes need only the CA certificate or its hash."
  }

  validation {
    condition     = var.user_data == null ? true : floor(length(replace(base64encode(var.user_data), "=", "")) * 6 / 8) <= 262144
    error_message = "user_data is over Compute Engine's limit of 256 KiB for a metadata value."
  }
}

variable "node_image" {
  description = "The nodes' image or image family. It needs cloud-init and Shielded VM support, and is required if there is a pool."
  type        = string
  default     = null

  validation {
    condition     = var.user_data == null || var.node_image != null
    error_message = "node_image is required when user_data is set."
  }
}

variable "pool_name" {
  description = "The managed instance group's exact name. The default is made from the cluster's name. Changing it replaces every node."
  type        = string
  default     = null

  validation {
    condition     = var.pool_name == null || can(regex("^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$", var.pool_name))
    error_message = "pool_name must be up to 63 lower-case letters, digits and dashes. It must start with a letter, and not end with a dash."
  }
}

variable "machine_type" {
  description = "The nodes' machine type, which must suit the image's architecture."
  type        = string
  default     = "e2-standard-2"
  nullable    = false
}

variable "zone" {
  description = "The only zone for the pool. By default Google spreads it over three zones of the control plane's region."
  type        = string
  default     = null

  validation {
    condition = var.zone == null ? true : alltrue([
      for instance in var.control_plane_instances : startswith(instance, replace(var.zone, "/-[a-z]$/", "-")) && can(regex("^[a-z]+-[a-z0-9]+-[a-z]$", var.zone))
    ])
    error_message = "zone must be a zone in the control plane's region, such as europe-west1-b."
  }
}

variable "subnetwork" {
  description = "The pool's subnetwork, in the control plane's network and region. The default is the control plane's."
  type        = string
  default     = null

  validation {
    condition     = var.subnetwork == null || can(regex("^projects/[^/]+/regions/[^/]+/subnetworks/[^/]+$", var.subnetwork))
    error_message = "subnetwork must be projects/PROJECT/regions/REGION/subnetworks/NAME."
  }
}

variable "public_ip" {
  description = "Whether nodes get external addresses. By default they do if they share the subnetwork of a control plane that has them."
  type        = bool
  default     = null
}

variable "initial_size" {
  description = "The number of nodes that the pool starts with. A later change is ignored, so that an apply never undoes an autoscaler's work."
  type        = number
  default     = 2
  nullable    = false

  validation {
    condition     = var.initial_size >= 0 && floor(var.initial_size) == var.initial_size
    error_message = "initial_size must be a whole number of at least 0."
  }
}

variable "disk_size" {
  description = "The size of each node's boot disk, in GiB."
  type        = number
  default     = 50
  nullable    = false

  validation {
    condition     = var.disk_size >= 10 && floor(var.disk_size) == var.disk_size
    error_message = "disk_size must be a whole number of at least 10."
  }
}

variable "disk_type" {
  description = "The boot disk's type. Newer machine types need hyperdisk-balanced."
  type        = string
  default     = "pd-balanced"
  nullable    = false
}

variable "secure_boot" {
  description = "Whether nodes use Secure Boot. Turn it off if they load unsigned kernel modules."
  type        = bool
  default     = true
  nullable    = false
}

variable "can_ip_forward" {
  description = "Whether nodes may send from addresses that are not their own. A CNI that uses VPC routes needs this, but it weakens the server's check of the source address."
  type        = bool
  default     = false
  nullable    = false
}

variable "network_tags" {
  description = "More network tags for the pool's VMs, which always have the pool's name as one. If the cloud controller's config has node-tags, give one of those."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "labels" {
  description = "Labels for the pool's VMs and disks."
  type        = map(string)
  default     = {}
  nullable    = false

  validation {
    condition = alltrue([
      for key, value in var.labels :
      can(regex("^[\\p{Ll}\\p{Lo}][\\p{Ll}\\p{Lo}\\p{N}_-]{0,62}$", key)) && can(regex("^[\\p{Ll}\\p{Lo}\\p{N}_-]{0,63}$", value))
    ])
    error_message = "A label's key and value may each have up to 63 lower-case letters, digits, dashes and underscores, and the key must start with a letter."
  }
}
