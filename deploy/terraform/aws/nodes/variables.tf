# The parent module checks these values and supplies their defaults.

variable "name" {
  description = "A name for the resources, of at most 32 letters, digits and dashes."
  type        = string
}

variable "cluster_name" {
  description = "The cluster's name, for tags."
  type        = string
}

variable "cluster_tag" {
  description = "NAME in the tag kubernetes.io/cluster/NAME."
  type        = string
}

variable "tag_security_group" {
  description = "Whether the nodes' security group gets the cluster's tag."
  type        = bool
}

variable "dns_record" {
  description = "The name of the server's DNS record, for which the pool waits, or null."
  type        = string
}

variable "vpc_id" {
  description = "The cluster's VPC."
  type        = string
}

variable "instance_profile" {
  description = "The name of the nodes' instance profile."
  type        = string
}

variable "create_instance_profile" {
  description = "Whether to make the profile and its role."
  type        = bool
}

variable "control_plane_security_group_ids" {
  description = "The control plane's security groups."
  type        = set(string)
}

variable "create_control_plane_rules" {
  description = "Whether to add rules to the security groups of the control plane and of existing workers."
  type        = bool
}

variable "node_security_group_ids" {
  description = "Existing security groups of workers."
  type        = set(string)
}

variable "worker_security_group_ids" {
  description = "The security groups of existing workers that the control plane does not have."
  type        = set(string)
}

variable "shared_security_group_ids" {
  description = "The security groups of existing workers that the control plane has too."
  type        = set(string)
}

variable "api_server_port" {
  description = "The API server's port."
  type        = number
}

variable "extra_control_plane_ports" {
  description = "More port ranges that nodes may reach on the control plane."
  type        = list(object({ protocol = string, from = number, to = number }))
}

variable "pool" {
  description = "The pool's settings, or null for no pool."
  type = object({
    name          = string
    user_data     = string
    image         = string
    instance_type = string
    subnet_ids    = list(string)
    public_ip     = optional(bool)
    initial_size  = number
    min_size      = number
    max_size      = number
    disk_size     = number
    key_name      = optional(string)
    tags          = map(string)
  })
}
