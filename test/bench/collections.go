package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// A method fetches one shard and returns its size.
type method struct {
	kind, name string
	fetch      func(ctx context.Context, s *server, selector string) (int, error)
}

const pageSize = 500

var (
	podList         = method{"pods", "LIST", listPods(0)}
	podPages        = method{"pods", "paged LIST", listPods(pageSize)}
	podWatchList    = method{"pods", "WatchList", watchListPods}
	recordPages     = method{"custom resources", "paged LIST", listRecords}
	recordWatchList = method{"custom resources", "WatchList", watchListRecords}
)

func listPods(limit int64) func(context.Context, *server, string) (int, error) {
	return func(ctx context.Context, s *server, selector string) (pods int, err error) {
		for options := (metav1.ListOptions{ShardSelector: selector, Limit: limit}); ; {
			page, err := s.client.CoreV1().Pods(s.namespace).List(ctx, options)
			if err != nil {
				return 0, err
			}
			pods, options.Continue = pods+len(page.Items), page.Continue
			if options.Continue == "" {
				return pods, nil
			}
		}
	}
}

var errEarlyEnd = errors.New("the watch ended before its initial events did")

func watchListPods(ctx context.Context, s *server, selector string) (pods int, err error) {
	stream, err := s.client.CoreV1().Pods(s.namespace).Watch(ctx, metav1.ListOptions{
		ShardSelector: selector, SendInitialEvents: new(true), AllowWatchBookmarks: true,
		ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
	})
	if err != nil {
		return 0, err
	}
	defer stream.Stop()
	for event := range stream.ResultChan() {
		if event.Type == watch.Bookmark {
			return pods, nil
		}
		pods++
	}
	return 0, errEarlyEnd
}

// Custom resources are counted and not decoded, which would take most of the machine from the server.
func (s *server) records(selector string) *rest.Request {
	request := s.client.Discovery().RESTClient().Get().AbsPath("/apis", workload.RecordVersion,
		"records").SetHeader("Accept", "application/json")
	if selector != "" {
		request.Param("shardSelector", selector)
	}
	return request
}

func listRecords(ctx context.Context, s *server, selector string) (records int, err error) {
	for token := ""; ; {
		body, err := s.records(selector).Param("limit", strconv.Itoa(pageSize)).Param("continue", token).DoRaw(ctx)
		if err != nil {
			return 0, err
		}
		records += bytes.Count(body, []byte(`"kind":"`+workload.RecordKind+`"`))
		// The list's own metadata comes last.
		var list struct{ Metadata metav1.ListMeta }
		if err := json.Unmarshal(append([]byte("{"), body[bytes.LastIndex(body, []byte(`"metadata":`)):]...),
			&list); err != nil {
			return 0, err
		}
		token = list.Metadata.Continue
		if token == "" {
			return records, nil
		}
	}
}

func watchListRecords(ctx context.Context, s *server, selector string) (records int, err error) {
	stream, err := s.records(selector).Param("watch", "true").Param("sendInitialEvents", "true").
		Param("allowWatchBookmarks", "true").Param("resourceVersionMatch", "NotOlderThan").Stream(ctx)
	if err != nil {
		return 0, err
	}
	defer stream.Close()
	for lines := bufio.NewReaderSize(stream, 32<<10); ; records++ {
		line, err := lines.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			err = errEarlyEnd
		}
		if err != nil || !bytes.HasPrefix(line, []byte(`{"type":"ADDED"`)) {
			return records, err
		}
	}
}

// A split is a number of equal shards by one key. With none, the collection is read unsharded.
type split struct {
	key    shard.Key
	shards int
}

func (s split) selector(i int) string {
	if s.shards == 0 {
		return ""
	}
	text, err := shard.Selector{
		Key: s.key, Ranges: shard.NewSet(shard.Range(keyspace.Shard(uint64(i), uint64(s.shards)))),
	}.Text()
	if err != nil {
		panic(err) // The keys are constants.
	}
	return text
}

// conditions are how a client talks to the server. The zero value is client-go's default.
type conditions struct{ uncompressed, ownConnection bool }

func (c conditions) String() string {
	return fmt.Sprint(map[bool]string{false: "gzip", true: "no compression"}[c.uncompressed], ", ",
		map[bool]string{false: "shared connections", true: "a connection each"}[c.ownConnection])
}

// under returns the server as one more client sees it.
func (s *server) under(c conditions) (*server, error) {
	if c == (conditions{}) {
		return s, nil
	}
	config := s.Config()
	config.DisableCompression = c.uncompressed
	if c.ownConnection {
		config.Dial = new(net.Dialer).DialContext // client-go shares no transport between clients that dial.
	}
	other := *s
	var err error
	other.client, err = workload.Client(config)
	return &other, err
}
