# The parent module checks these values and supplies their defaults.

variable "name" {
  description = "A name for the resources, of at most 32 lower-case letters, digits and dashes."
  type        = string
}

variable "project" {
  description = "The project that holds the cluster's VMs."
  type        = string
}

variable "region" {
  description = "The cluster's region."
  type        = string
}

variable "network" {
  description = "The cluster's network, as projects/PROJECT/global/networks/NAME."
  type        = string
}

variable "network_project" {
  description = "The project that holds the network."
  type        = string
}

variable "dns_record" {
  description = "The name of the server's DNS record, for which the pool waits, or null."
  type        = string
}

variable "worker_accounts" {
  description = "The emails of the service accounts of existing workers."
  type        = set(string)
}

variable "control_plane_accounts" {
  description = "The emails of the control plane's service accounts."
  type        = set(string)
}

variable "service_account" {
  description = "The email of the nodes' service account."
  type        = string
}

variable "create_service_account" {
  description = "Whether to make the account."
  type        = bool
}

variable "api_server_port" {
  description = "The API server's port."
  type        = number
}

variable "extra_control_plane_ports" {
  description = "More port ranges that nodes may reach on the control plane."
  type        = list(object({ protocol = string, from = number, to = number }))
}

variable "pod_cidrs" {
  description = "The pods' ranges, if their traffic has no tunnel."
  type        = list(string)
}

variable "pool" {
  description = "The pool's settings, or null for no pool."
  type = object({
    name           = string
    user_data      = string
    image          = string
    machine_type   = string
    zone           = optional(string)
    subnetwork     = string
    public_ip      = bool
    initial_size   = number
    disk_size      = number
    disk_type      = string
    secure_boot    = bool
    can_ip_forward = bool
    network_tags   = list(string)
    labels         = map(string)
  })
}
