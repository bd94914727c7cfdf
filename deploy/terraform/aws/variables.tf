variable "cluster_name" {
  description = "The cluster's name, as in the server's cluster.name."
  type        = string

  validation {
    condition     = can(regex("^[A-Za-z0-9._-]+$", var.cluster_name))
    error_message = "cluster_name may have only letters, digits, dots, dashes and underscores."
  }
}

variable "cluster_tag" {
  description = "NAME in the tag kubernetes.io/cluster/NAME, by which the cloud controller knows its nodes. The default is the control plane's, or cluster_name if it has none."
  type        = string
  default     = null

  validation {
    condition     = var.cluster_tag == null || can(regex("^[^/*?]{1,106}$", var.cluster_tag))
    error_message = "cluster_tag must be only the NAME of kubernetes.io/cluster/NAME, with at most 106 characters and no wildcard."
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
    condition = !var.create_dns_record || var.dns_zone_id != null || !anytrue([
      can(regex("^[^.]+\\.[^.]+$", var.server_name)) && !can(regex("(?i)\\.(internal|example|test)$", var.server_name)),
      can(regex("(?i)(^|\\.)((ec2|compute)\\.internal|amazonaws\\.com(\\.cn)?)$", var.server_name)),
    ])
    error_message = "server_name is a whole domain, or a name that belongs to the cloud, and a private zone for it would hide other names from every machine in the network. Use a name such as node-authorizer.prod.example.com."
  }
}

# The control plane

variable "control_plane_addresses" {
  description = "The private IPv4 address of each control-plane instance."
  type        = list(string)

  validation {
    condition     = length(var.control_plane_addresses) > 0 && alltrue([for address in var.control_plane_addresses : can(cidrnetmask("${address}/32"))])
    error_message = "control_plane_addresses must list one or more IPv4 addresses, such as 10.0.1.10."
  }
}

variable "vpc_id" {
  description = "The cluster's VPC. It is needed only if another VPC in the region uses the same addresses."
  type        = string
  default     = null

  validation {
    condition     = var.vpc_id == null || can(regex("^vpc-[0-9a-f]+$", var.vpc_id))
    error_message = "vpc_id must be an ID such as vpc-0abc."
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

variable "control_plane_security_group_ids" {
  description = "The control plane's security groups, to which rules are added. By default they are chosen from the instances' groups."
  type        = list(string)
  default     = null

  validation {
    condition     = var.control_plane_security_group_ids == null ? true : length(var.control_plane_security_group_ids) > 0
    error_message = "control_plane_security_group_ids must not be empty. To add no rules, set create_control_plane_rules to false."
  }
}

variable "create_control_plane_rules" {
  description = "Whether to add rules to the security groups of the control plane and of existing workers. Turn it off if their owner removes rules that it did not make."
  type        = bool
  default     = true
  nullable    = false
}

variable "control_plane_autoscaling_groups" {
  description = "The names of the control plane's Auto Scaling groups, which then register new instances with the balancer."
  type        = list(string)
  default     = []
  nullable    = false
}

# The server

variable "create_dns_record" {
  description = "Whether to make server_name point at the balancer. Turn it off if you keep the name elsewhere."
  type        = bool
  default     = true
  nullable    = false
}

variable "dns_zone_id" {
  description = "An existing Route 53 zone for the record. By default a private zone is made for server_name alone."
  type        = string
  default     = null
}

variable "kms_key_arn" {
  description = "The KMS key that the server may sign with, if the CA's key is in KMS."
  type        = string
  default     = null

  validation {
    condition     = var.kms_key_arn == null || can(regex("^arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/[A-Za-z0-9-]+$", var.kms_key_arn))
    error_message = "kms_key_arn must be the ARN of one key. An alias does not work in a policy, and a wildcard would allow too much."
  }
}

variable "assume_role_arns" {
  description = "Roles that the server may assume, to look up instances in other accounts."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for arn in var.assume_role_arns : can(regex("^arn:[a-z-]+:iam::[0-9]{12}:role/[^*?]+$", arn))])
    error_message = "Each of assume_role_arns must be the ARN of one role, with no wildcard."
  }
}

# The nodes

variable "instance_profile" {
  description = "The name of the nodes' instance profile."
  type        = string

  validation {
    condition     = can(regex("^[A-Za-z0-9+=,.@_-]{1,128}$", var.instance_profile))
    error_message = "instance_profile must be a name, not an ARN: up to 128 letters, digits and any of +=,.@_-"
  }
}

variable "create_instance_profile" {
  description = "Whether to make the profile, with a role that has no permissions. If false, it must exist already."
  type        = bool
  default     = true
  nullable    = false
}

variable "node_security_group_ids" {
  description = "Existing security groups of workers. They may call the server, and are attached to the pool."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for id in var.node_security_group_ids : can(regex("^sg-[0-9a-f]+$", id))])
    error_message = "Each of node_security_group_ids must be an ID such as sg-0abc."
  }
}

variable "worker_security_group_ids" {
  description = "The security groups of existing workers, which are opened to the nodes, and the nodes to them. They are not attached. By default they are chosen from the groups of the instances that have the cluster's tag or one of worker_addresses."
  type        = list(string)
  default     = null

  validation {
    condition     = alltrue([for id in coalesce(var.worker_security_group_ids, []) : can(regex("^sg-[0-9a-f]+$", id))])
    error_message = "Each of worker_security_group_ids must be an ID such as sg-0abc."
  }
}

variable "worker_addresses" {
  description = "The private IPv4 addresses of some existing workers, by which their security groups are found if they lack the cluster's tag. An address that no instance has is ignored."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = length(var.worker_addresses) <= 100 && alltrue([for address in var.worker_addresses : can(cidrnetmask("${address}/32"))])
    error_message = "worker_addresses may list up to 100 IPv4 addresses. One worker of each security group is enough."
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
}

variable "node_image" {
  description = "The ID of the nodes' AMI. It is required if there is a pool."
  type        = string
  default     = null

  validation {
    condition     = var.user_data == null || var.node_image != null
    error_message = "node_image is required when user_data is set."
  }

  validation {
    condition     = var.node_image == null || can(regex("^ami-[0-9a-f]+$", var.node_image))
    error_message = "node_image must be an AMI ID such as ami-0abc."
  }
}

variable "node_root_device" {
  description = "The deviceName of the root disk in Karpenter's EC2NodeClass. The plan stops if node_image has another. The pool does not need it."
  type        = string
  default     = null

  validation {
    condition     = var.node_root_device == null || var.node_image != null
    error_message = "node_image is required when node_root_device is set."
  }
}

variable "pool_name" {
  description = "The Auto Scaling group's exact name. The default is CLUSTER-workers. Changing it replaces every node."
  type        = string
  default     = null

  validation {
    condition     = var.pool_name == null || can(regex("^[!-9;-~]{1,255}$", var.pool_name))
    error_message = "pool_name must be 1 to 255 printable ASCII characters, with no space or colon."
  }
}

variable "instance_type" {
  description = "The nodes' instance type, which must suit the image's architecture."
  type        = string
  default     = "m6i.large"
  nullable    = false
}

variable "subnet_ids" {
  description = "The pool's subnets. The default is the control plane's."
  type        = list(string)
  default     = null

  validation {
    condition     = var.subnet_ids == null ? true : length(var.subnet_ids) > 0
    error_message = "subnet_ids must not be empty. For the control plane's subnets, set it to null."
  }
}

variable "public_ip" {
  description = "Whether nodes get public addresses. By default they do if they share the subnets of a control plane that has them, and otherwise the subnet decides."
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

variable "min_size" {
  description = "The fewest nodes that the pool may have."
  type        = number
  default     = 0
  nullable    = false

  validation {
    condition     = var.min_size >= 0
    error_message = "min_size must be at least 0."
  }
}

variable "max_size" {
  description = "The most nodes that the pool may have. Lowering it below the pool's size ends nodes."
  type        = number
  default     = 100
  nullable    = false

  validation {
    condition     = var.max_size >= max(1, var.min_size, var.initial_size)
    error_message = "max_size must be at least 1, and at least min_size and initial_size."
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

variable "key_name" {
  description = "An EC2 key pair for SSH. No rule here opens SSH to anything outside the cluster."
  type        = string
  default     = null
}

variable "tags" {
  description = "Tags for the pool's instances and disks."
  type        = map(string)
  default     = {}
  nullable    = false

  validation {
    condition     = alltrue([for key, value in var.tags : !startswith(lower(key), "aws:") && length(key) <= 128 && length(value) <= 256])
    error_message = "A tag's key may have 128 characters and may not start with aws:, and its value may have 256."
  }
}
