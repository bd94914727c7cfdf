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

variable "control_plane_accounts" {
  description = "The emails of the control plane's service accounts."
  type        = set(string)
}

variable "server_name" {
  description = "The DNS name or IP address that nodes call."
  type        = string
}

variable "subnetwork" {
  description = "The subnetwork for the balancer's address."
  type        = string
}

variable "instances" {
  description = "Each control-plane VM, by ZONE/NAME."
  type        = map(object({ address = string, subnetwork = string }))
}

variable "instance_groups" {
  description = "Existing instance groups to use as backends, in place of the VMs."
  type        = list(string)
}

variable "node_account" {
  description = "The email of the nodes' service account."
  type        = string
}

variable "create_dns_record" {
  description = "Whether to make server_name point at the balancer."
  type        = bool
}

variable "dns_zone" {
  description = "An existing Cloud DNS zone, or null to make one."
  type        = string
}
