// Package shard describes parts of a Kubernetes collection.
//
// A Key picks a string from each object, a Hash turns that string into a point in the 64-bit hash space, and a Set of
// ranges in that space is a shard. The API server computes points from the same source code.
package shard

import (
	"github.com/kubeshard/kubeshard/internal/keyspace"
)

// Key names the string of an object that is hashed. Its value is the key's spelling in a selector.
type Key string

// The owner is the owner reference with controller: true. An object without one is its own
// owner, so parents by NamespacedName and children by OwnerNamespacedName land together.
const (
	UID                 Key = "object.metadata.uid"
	Namespace           Key = "object.metadata.namespace"
	Name                Key = "object.metadata.name"
	NamespacedName      Key = "namespacedName(object)"
	OwnerUID            Key = "owner.uid"
	OwnerName           Key = "owner.name"
	OwnerNamespacedName Key = "namespacedName(owner)"
	// NodeName is a key of pods.
	NodeName Key = "object.spec.nodeName"
)

// Label returns the key that hashes a label's value. The value is empty if the label is absent.
func Label(label string) Key {
	return Key(keyspace.Key{Kind: keyspace.Label, Arg: label}.String())
}

// Field returns the key that hashes one of a CRD's selectable fields, such as "spec.color".
func Field(path string) Key {
	return Key(keyspace.Key{Kind: keyspace.Field, Arg: path}.String())
}

// Hash names a hash function. The zero value means FNV1a for UID and OwnerUID, and XXH64 for other keys.
type Hash string

const (
	// FNV1a is the only hash of a stock server. It spreads UIDs evenly, and similar names badly.
	FNV1a Hash = "fnv1a"
	// XXH64 spreads any strings evenly.
	XXH64 Hash = "xxh64"
)

// parseKeyAndHash parses a key and a hash into the pair that maps objects to points, filling in the default hash.
func parseKeyAndHash(key Key, hash Hash) (keyAndHash keyspace.KeyAndHash, err error) {
	keyAndHash.Key, err = keyspace.ParseKey(string(key))
	if err != nil {
		return keyAndHash, err
	}
	switch {
	case hash != "":
		keyAndHash.Hash, err = keyspace.ParseHash(string(hash))
	case keyAndHash.Key.Kind != keyspace.UID && keyAndHash.Key.Kind != keyspace.OwnerUID:
		keyAndHash.Hash = keyspace.XXH64
	}
	return keyAndHash, err
}
